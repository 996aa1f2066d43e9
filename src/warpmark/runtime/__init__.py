"""What every kernel family needs: arrays in and out, compiling, planning and launching."""

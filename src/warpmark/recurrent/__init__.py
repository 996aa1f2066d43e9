"""Recurrent attention: argument checks, the choice of a schedule, and the schedules."""

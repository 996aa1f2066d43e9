"""The choice of schedule, the number of kernel variants and the scratch memory, from layouts alone."""

import random
import shutil
from itertools import product

import pytest

from tests.gpu.calls import SCHEDULES
from tests.recurrent.schedules import blocked, by_sizes, preferring, whole_sweeps
from tests.recurrent.test_emulated_kernels import NARROW, WIDE, run
from tests.recurrent_cases import DTYPES, Problem, assert_accurate, make_inputs
from warpmark.recurrent import choice, pieces, planning
from warpmark.recurrent.direct import Direct
from warpmark.runtime.device import Gpu
from warpmark.runtime.plan import SAVED
from warpmark.runtime.views import View

H100 = Gpu("sm_90a", 132)
GPUS = [H100, Gpu("sm_80", 108), Gpu("sm_120", 24)]
each_gpu = pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.arch)

TRAIN = Problem(8, 16, 1, 4096, 64, 128, has_grad_state=False)
BDH = Problem(32, 4, 1, 512, 8192, 256, has_state=False, has_decay=False, has_grad_state=False)


def views_of(problem):
    return {
        name: View.contiguous(name, problem.dtype_of(name).name, shape)
        for name, shape in problem.input_shapes().items()
        if problem.is_given(name)
    }


def both_plans(problem, gpu=H100, saves=True, need=None):
    """The forward and the backward plan, each with the arrays that its call is given."""
    views = views_of(problem)
    inputs = {name: view for name, view in views.items() if not name.startswith("grad_")}
    forward = planning.plan_forward(gpu, inputs, saves, problem.include_current, problem.has_grad_state)
    backward = planning.plan_backward(gpu, views, forward.sizes[SAVED] > 0, problem.include_current, need or inputs)
    return (forward, inputs), (backward, views)


def sizes_of(problem):
    return planning.Problem.checked(views_of(problem), problem.include_current).sizes


def kernel_names(problem, **options):
    return [[launch.kernel.name for launch in plan.launches] for plan, _ in both_plans(problem, **options)]


def assert_scratch_is_bounded(problem, gpu, **options):
    (forward, _), (backward, _) = plans = both_plans(problem, gpu, **options)
    assert backward.sizes[SAVED] in (0, forward.sizes[SAVED]), problem
    for plan, views in plans:
        array_bytes = sum(view.nbytes for view in (*views.values(), *plan.results) if view)
        assert plan.call_buffers()[1] + plan.sizes[SAVED] < array_bytes + (512 << 20), (problem, options)


def test_small_call_takes_one_launch_forward_and_two_backward():
    problem = Problem(2, 8, 1, 64, 64, 128, "float32")
    assert kernel_names(problem) == [["direct_forward"], ["sweep_backward", "finish"]]


def test_many_narrow_heads_store_no_states():
    forward, backward = kernel_names(TRAIN)
    assert forward == ["sweep_forward"]
    assert set(backward) == {"sweep_backward", "finish"}


def test_few_long_heads_are_cut_into_segments():
    forward, _ = kernel_names(TRAIN.but(batch=1, heads=8, length=65536))
    assert forward == ["state_scan", "segment_carry", "sweep_forward"]


def test_short_wide_problem_without_a_state_takes_the_quadratic_form():
    forward, backward = kernel_names(BDH)
    assert forward == ["block_scores", "block_mix"]
    assert backward == ["block_scores", "block_scores", "block_mix", "block_mix", "finish"]


def test_long_wide_problem_scans_between_blocks():
    forward, _ = kernel_names(Problem(2, 4, 1, 8192, 2048, 256))
    assert forward[-3:] == ["state_scan", "block_scores", "block_mix"]


@pytest.mark.parametrize(("batch", "expected"), [(256, ["step"]), (1, ["step", "finish"])])
def test_one_token_takes_the_decoding_step(batch, expected):
    assert kernel_names(Problem(batch, 8, 1, 1, 4096, 128))[0] == expected


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("has_state", [False, True])
def test_few_tokens_and_a_wide_state_fill_the_gpu(has_state, dtype):
    (forward, _), _ = both_plans(Problem(1, 2, 1, 40, 32768, 256, dtype, has_state=has_state, has_grad_state=False))
    assert all(launch.blocks > 100 for launch in forward.launches if launch.kernel.name != "finish")


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gpu_tests_problems_take_the_schedules_of_their_names(dtype):
    with preferring(by_sizes):
        sizes = {name: sizes_of(problem.but(dtype=dtype)) for name, problem in SCHEDULES.items()}
        chosen = {name: choice.forward(H100, each) for name, each in sizes.items()}
    assert isinstance(chosen["direct"], Direct) == (dtype == "float32")
    assert chosen["sliced"].slicing.blocks > 1 and chosen["sliced"].round.slice_chunks == 1
    assert chosen["whole_heads"].round.block_sequences > 1
    assert chosen["deep"].slicing.depth_slices > 1
    assert chosen["segmented"].segment_length < SCHEDULES["segmented"].length
    assert chosen["blocked"].length < SCHEDULES["blocked"].length
    assert chosen["single_block"].length >= SCHEDULES["single_block"].length
    assert chosen["sliced_blocks"].slice_depth < SCHEDULES["sliced_blocks"].key_width


@pytest.mark.parametrize(("batch", "heads", "refinement"), [(1, 16, 2), (3, 16, 1), (8, 1, 1), (4, 4, 0)])
def test_few_sequences_or_heads_refine_the_decays_gradient(batch, heads, refinement):
    _, (backward, _) = both_plans(Problem(batch, heads, 1, 100, 64, 64))
    assert dict(backward.launches[0].kernel.config)["kRefinement"] == refinement


def test_saved_spares_the_backward_pass_its_scores():
    with_saved, without = (kernel_names(BDH, saves=saves)[1] for saves in (True, False))
    assert without == ["block_scores", *with_saved]


def test_need_skips_the_other_gradients_work():
    assert kernel_names(BDH, need={"value"})[1] == ["block_mix", "finish"]
    assert kernel_names(TRAIN, need={"state"})[1] == ["state_scan"]


@each_gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("widths", [(64, 128), (128, 64), (2048, 256)])
def test_a_hundred_lengths_and_batch_sizes_need_few_variants(widths, dtype, gpu):
    problems = (Problem(1 + 7 * i % 40, 4, 1, i + round(50_000 ** (i / 99)), *widths, dtype) for i in range(100))
    plans = (plan for problem in problems for plan, _ in both_plans(problem, gpu))
    assert len({launch.kernel for plan in plans for launch in plan.launches}) <= 16


def random_problem(generator):
    def size(*bits):
        return int(2 ** generator.uniform(0, generator.choice(bits)))

    heads = size(2, 7, 17)
    sizes = size(2, 8, 17), heads, generator.choice((1, heads)), size(8, 14, 24), size(7, 16), size(7, 10)
    return Problem(*sizes, generator.choice(list(DTYPES)), *(generator.random() < 0.5 for _ in range(5)))


@each_gpu
def test_scratch_of_random_problems_is_bounded(gpu):
    generator, tried = random.Random(0), 0
    while tried < 1000:
        problem = random_problem(generator)
        if 1 << 26 < sum(view.nbytes for view in views_of(problem).values()) < 1 << 35:
            need = generator.choice([None, None, {"query"}, {"value"}, {"decay"}])
            assert_scratch_is_bounded(problem, gpu, saves=generator.random() < 0.5, need=need)
            tried += 1


AWKWARD = {
    "one_endless_head": Problem(1, 1, 1, 1 << 27, 64, 128),
    "one_endless_thin_head": Problem(1, 1, 1, 1 << 27, 1, 1),
    "square_state": Problem(2, 4, 1, 32768, 1024, 1024),
    "widest_state_and_few_tokens": Problem(2, 4, 1, 3, 65536, 1024),
    "widest_state_and_many_tokens": Problem(1, 4, 1, 20_000, 65536, 1024),
    "thin_query_and_wide_shared_value": Problem(64, 64, 1, 512, 1, 1024),
    "many_short_sequences": Problem(100_000, 16, 1, 4, 8, 136),
    "many_short_heads": Problem(1, 1_000_000, 1, 4, 8, 136),
    "many_scalars": Problem(1 << 20, 64, 1, 2, 1, 1),
}


@each_gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", AWKWARD)
def test_scratch_of_awkward_problems_is_bounded(name, dtype, gpu):
    problem = AWKWARD[name].but(dtype=dtype)
    for variant in (problem, problem.but(has_state=False, has_grad_state=False), problem.as_retnet()):
        assert_scratch_is_bounded(variant, gpu)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("need", [None, {"decay"}, {"value"}, {"query"}], ids=str)
def test_scratch_of_one_head_with_the_largest_state_is_bounded(need, dtype):
    for length, has_state, has_grad_state in product((2, 300, 1100, 2100, 4100, 9000), (False, True), (False, True)):
        problem = Problem(1, 1, 1, length, 65536, 1024, dtype, has_state=has_state, has_grad_state=has_grad_state)
        assert_scratch_is_bounded(problem, H100, need=need)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("widths", [(16, 16), (64, 128), (256, 512), (8192, 256)])
def test_ten_times_the_length_takes_ten_times_the_estimated_time_and_bounded_scratch(widths, dtype):
    usual, long = (Problem(1, 4, 1, length, *widths, dtype) for length in (200_000, 2_000_000))
    times = [
        choice.forward(H100, each).us + choice.backward(H100, each, True).us for each in map(sizes_of, (usual, long))
    ]
    assert times[1] < 11 * times[0]
    assert_scratch_is_bounded(long, H100)


@pytest.mark.parametrize("grown", ["batch", "heads", "length"])
@pytest.mark.parametrize("problem", [TRAIN, BDH, Problem(2, 4, 1, 8192, 2048, 256)], ids=["train", "bdh", "bdh_long"])
def test_planning_ten_times_the_usual_size_is_little_more_work(problem, grown, monkeypatch):
    """Planning time goes into launches, those of rejected plans included, so they are counted instead of timed."""
    planned = []
    launch = planning.Plan.launch
    monkeypatch.setattr(planning.Plan, "launch", lambda *arguments: planned.append(launch(*arguments)))
    both_plans(problem.but(**{grown: 10 * getattr(problem, grown)}))
    assert 0 < len(planned) < 100


@pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")
@pytest.mark.parametrize(
    "cut",
    [(2, 3, 192, 136), (1, 2, 192, 136), (1, 1, 128, 136), (1, 1, 128, 64)],
    ids=["sequences", "heads", "heads_and_time", "latent"],
)
@pytest.mark.parametrize(
    ("problem", "rule"),
    [(NARROW.but(key_width=72), whole_sweeps), (WIDE, blocked), (WIDE.as_retnet(), blocked)],
    ids=["narrow", "wide", "retnet"],
)
def test_groups_give_the_results_of_the_whole(problem, rule, cut, monkeypatch):
    monkeypatch.setattr(pieces, "_cuts", lambda _: [pieces.Cut(*cut)])
    inputs = make_inputs(problem.but(batch=3, heads=3, value_heads=3 if problem.has_key else 1, length=150))
    with preferring(rule):
        results, kernels = run(inputs, Gpu("sm_90a", 3), saves=True)
    assert kernels.count("finish") > 2
    assert_accurate(results, inputs)

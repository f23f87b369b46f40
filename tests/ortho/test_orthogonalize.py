import pytest
import torch
from matrices import error, singular_values, through_svd, with_spectrum

import polarmesh as pm
from polarmesh.ortho.planning import precision
from polarmesh.ortho.schedule import PUBLISHED

LOW, HIGH = 0.73, 1.15


def ortho(path, x, *args, **kwargs):
    return pm.orthogonalize(x.to(path.device), *args, backend=path.backend, **kwargs)


@pytest.mark.parametrize(
    "shape",
    [(1, 1), (1, 37), (37, 1), (7, 13), (13, 7), (2, 3, 32, 32), (130, 150), (70, 290), (290, 70)],
)
def test_result_is_the_schedule_applied_to_the_singular_values(path, shape):
    x = torch.randn(shape)
    y = ortho(path, x)
    assert (y.shape, y.dtype, y.device.type) == (x.shape, x.dtype, path.device)
    forms = map(pm.Schedule, pm.Schedule.named("default").forms)
    assert min(error(y, through_svd(x, form)) for form in forms) < path.rounding
    assert error(y, pm.orthogonalize(x.double())) < path.rounding


@pytest.mark.parametrize("shape", [(24, 24), (16, 400)])
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_schedules_are_exact_in_float64(name, shape):
    x = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def plainly(s):
        for a, b, c in PUBLISHED[name]:
            s = a * s + b * s**3 + c * s**5
        return s

    assert error(pm.orthogonalize(x, name), through_svd(x, plainly)) < 1e-9
    assert torch.equal(pm.orthogonalize(x, name), pm.orthogonalize(x, list(PUBLISHED[name])))


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_schedules_stay_in_their_range(path, name):
    x = with_spectrum(torch.logspace(0, -2, 40).expand(2, 40), 600)
    low, high = pm.Schedule.named(name).bounds()
    values = singular_values(ortho(path, x, name))
    assert low - 0.03 < values.min() <= values.max() < high + 0.03


@pytest.mark.parametrize("cols", [64, 1024])
def test_accurate_is_within_one_percent(path, cols):
    spectrum = torch.logspace(0, -4, 64, dtype=torch.float64)
    spectrum = (spectrum / spectrum.norm()).clamp(min=1e-4)
    values = singular_values(ortho(path, with_spectrum(spectrum, cols), "accurate"))
    assert (values - 1).abs().max() < 0.01


def test_a_cubic_schedule_runs(path):
    x = torch.randn(12, 300)
    schedule = [(1.5, -0.5, 0.0)] * 3 + [(1.5, -0.5)] * 4
    assert error(ortho(path, x, schedule), through_svd(x, pm.Schedule(schedule))) < path.rounding


@pytest.mark.parametrize("scale", [1e-36, 1e-30, 1e-12, 1e20, 1e30, 1e37])
@pytest.mark.parametrize("shape", [(20, 24), (20, 300)])
def test_scale_does_not_matter(path, scale, shape):
    x = torch.randn(shape)
    assert error(ortho(path, x * scale), ortho(path, x)) < path.rounding


def test_each_matrix_of_a_batch_has_its_own_scale(path):
    x = torch.randn(9, 20)
    batch = ortho(path, x * torch.tensor([1e-30, 1.0, 1e30]).view(3, 1, 1))
    assert error(batch, ortho(path, x).expand(3, 9, 20)) < path.rounding


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_float64_keeps_its_whole_range(path, scale):
    x = torch.randn(9, 20, dtype=torch.float64)
    assert error(ortho(path, x * scale), ortho(path, x)) < path.rounding


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
)
def test_every_float_dtype(path, dtype):
    x = (100 * torch.randn(16, 48)).clamp(-400, 400).to(dtype)
    y = ortho(path, x)
    assert y.dtype == dtype
    assert error(y, pm.orthogonalize(x.double())) < path.rounding + torch.finfo(dtype).eps


VIEWS = {
    "transposed": lambda x: x.mT,
    "every other": lambda x: x[:, ::2, ::3],
    "offset": lambda x: x[1:, 1:, 3:-2],
    "batch last": lambda x: x.permute(2, 0, 1),
    "expanded batch": lambda x: x[:1].expand(2, -1, -1),
    "batch dims that do not merge": lambda x: x.view(3, 2, 8, 32).transpose(0, 1),
    "one column": lambda x: x[:, :, 5:6],
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_strides_and_the_input_is_kept(path, view):
    base = torch.randn(3, 16, 32, device=path.device)
    before, x = base.clone(), VIEWS[view](base)
    assert error(ortho(path, x), pm.orthogonalize(x.cpu().double().contiguous())) < path.rounding
    assert torch.equal(base, before)


@pytest.mark.parametrize("shape", [(1, 1), (1, 999), (999, 1), (7, 13), (64, 64), (150, 600)])
@pytest.mark.parametrize("kind", ["ones", "outer", "one entry", "expanded"])
def test_rank_one(path, shape, kind):
    x = {
        "ones": torch.ones(shape),
        "outer": torch.randn(shape[0], 1) * torch.randn(1, shape[1]),
        "one entry": torch.eye(*shape) * (torch.arange(shape[1]) == 0),
        "expanded": torch.ones(1, 1, device=path.device).expand(shape),
    }[kind]
    assert LOW < singular_values(ortho(path, x))[0] < HIGH


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 3, 4), (2, 0, 0)])
def test_empty(path, shape):
    assert ortho(path, torch.empty(shape)).shape == shape


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_zeros_and_non_finite_values_stay_in_their_own_matrix(path):
    x = torch.randn(4, 9, 20)
    x[0], x[1, 2, 3], x[2, 0, 0] = 0.0, torch.nan, torch.inf
    y = ortho(path, x)
    assert not y[0].any()
    assert y[1:3].isnan().all()
    assert error(y[3], ortho(path, x[3])) < path.rounding


def test_out(path):
    x = torch.randn(2, 9, 20, device=path.device)
    expected, strided = ortho(path, x), torch.empty(2, 20, 9, device=path.device).mT
    assert ortho(path, x, out=strided) is strided
    assert torch.equal(strided, expected)
    assert ortho(path, x, out=x) is x
    assert torch.equal(x, expected)


def test_autocast_inference_mode_and_gradients_change_nothing(path):
    x = torch.randn(9, 20, device=path.device, requires_grad=True)
    with torch.inference_mode():
        expected = ortho(path, x)
    with torch.autocast(path.device, torch.bfloat16):
        y = ortho(path, x)
    assert torch.equal(y, expected)
    assert not y.requires_grad


def test_reduced_matmul_precision_is_not_inherited():
    x = with_spectrum(torch.logspace(0, -3, 64), 1024, torch.Generator().manual_seed(0))
    expected = pm.orthogonalize(x.double())
    torch.set_float32_matmul_precision("medium")
    try:
        assert error(pm.orthogonalize(x), expected) < 1e-3
    finally:
        torch.set_float32_matmul_precision("highest")


def test_inside_torch_compile():
    x = torch.randn(9, 20)
    compiled = torch.compile(lambda x: 2 * pm.orthogonalize(x + 1), backend="eager")
    assert torch.equal(compiled(x), 2 * pm.orthogonalize(x + 1))


@pytest.mark.parametrize(("shape", "form"), [((130, 150), 2), ((300, 128), 2), ((128, 512), 3)])
@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_bf16_on_the_cpu(monkeypatch, shape, form, scale):
    monkeypatch.setattr(precision, "cpu_has_fast_bf16", lambda: True)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    y = pm.orthogonalize(x * scale)
    assert torch.equal(y, y.bfloat16().float())
    stable_form = pm.Schedule(pm.Schedule.named("default").forms[form])
    assert error(y, through_svd(x, stable_form)) < 8 * 2**-8


@pytest.mark.parametrize(("fast", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_the_cpu_takes_bf16_only_where_it_is_fast_and_stable(monkeypatch, fast, expected):
    monkeypatch.setattr(precision, "cpu_has_fast_bf16", lambda: fast)

    def chosen(name, side, dtype=torch.float32):
        return precision.choose(
            pm.Schedule.named(name), side, side, dtype, torch.device("cpu")
        ).dtype

    assert chosen("default", 768) == expected
    assert chosen("default", 16) == chosen("accurate", 768) == chosen("cans", 768) == torch.float32
    assert chosen("default", 768, torch.float64) == torch.float64


@pytest.mark.parametrize(
    ("arguments", "raised", "message"),
    [
        ({"x": torch.ones(3, 3, dtype=torch.int64)}, TypeError, r"torch.int64.*\.float\(\)"),
        ({"x": torch.ones(3, 3, dtype=torch.bool)}, TypeError, "torch.bool"),
        ({"x": torch.ones(3, 3, dtype=torch.complex64)}, TypeError, "complex64.*real"),
        ({"x": torch.eye(3).to_sparse()}, TypeError, "sparse.*to_dense"),
        ({"x": torch.ones(5)}, ValueError, r"\(5,\).*reshape"),
        ({"x": [[1.0]]}, TypeError, "list.*as_tensor"),
        ({"schedule": "quick"}, ValueError, "'quick'.*'default'"),
        ({"schedule": (3.4, -4.7, 2.0)}, TypeError, "one triple for each step"),
        ({"schedule": None}, TypeError, "None"),
        ({"schedule": []}, ValueError, "empty"),
        ({"schedule": [(1.0, 2.0, 3.0, 4.0)]}, ValueError, r"\(1.0, 2.0, 3.0, 4.0\)"),
        ({"schedule": [(1.0, float("nan"), 3.0)]}, ValueError, "finite"),
        ({"schedule": [(3.4, 4.7, 2.0)] * 5}, ValueError, "diverges"),
        ({"backend": "cuda"}, ValueError, "'cuda'.*'triton'"),
        ({"backend": "triton"}, pm.BackendUnavailableError, "backend='torch'"),
        ({"out": torch.empty(3, 4)}, ValueError, r"\(3, 4\).*empty_like"),
        ({"out": torch.empty(3, 3).double()}, ValueError, "float64"),
    ],
)
def test_bad_input_names_the_value_and_the_fix(arguments, raised, message):
    with pytest.raises(raised, match=message):
        pm.orthogonalize(**{"x": torch.eye(3), **arguments})


def test_a_schedule_too_fine_for_fp16_is_not_run_in_fp16(kernel_device):
    x, schedule = torch.randn(8, 30, device=kernel_device), pm.Schedule.design(0.05, 1e-4)
    assert (singular_values(pm.orthogonalize(x, schedule)) - 1).abs().max() < 1e-4
    with pytest.raises(ValueError, match="more precision"):
        pm.orthogonalize(x, schedule, "triton")

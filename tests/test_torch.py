"""The PyTorch front end against the oracles, and against gsplat where that can run."""

import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat.meta import BACKGROUND, PINHOLE, VIEWMAT
from rlx_splat.parity import GRADIENT_TOLERANCE, GSPLAT_GRADIENT_TOLERANCE, GSPLAT_MEAN_TOLERANCE
from rlx_splat.reference import backward_reference, render_arrays

torch = pytest.importorskip("torch")

from rlx_splat.torch import rasterization  # noqa: E402

WIDTH, HEIGHT, COUNT = 70, 45, 200


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("cuda is absent")
    return request.param


def inputs(place, colors=(COUNT, 3), cameras=2, count=COUNT):
    """Arguments by name, all of them leaves. Some splats are out of view."""
    rng = np.random.default_rng(3)
    eyes = [(0.4, 0.3, 4), (-3, 1, 2.5)][:cameras]
    values = {
        "means": rng.normal(size=(count, 3)),
        "quats": rng.normal(size=(count, 4)),
        "scales": np.exp(rng.normal(-2.3, 0.6, (count, 3))),
        "opacities": rng.uniform(0.05, 0.9, count),
        "colors": rng.normal(0.1, 0.5, colors),
        "viewmats": [rs.Camera.look_at(eye, (0, 0, 0), (0, 1, 0), 50).viewmat for eye in eyes],
        "Ks": [[[60, 0, 33], [0, 64, 24], [0, 0, 1]]] * cameras,
    }
    return {
        name: torch.tensor(np.array(value), dtype=torch.float32, device=place, requires_grad=True)
        for name, value in values.items()
    }


def render(given, function=rasterization, **options):
    return function(**given, width=WIDTH, height=HEIGHT, **options)


def weights(tensor):
    values = np.random.default_rng(tensor.shape[-1]).uniform(-0.7, 1.3, tensor.shape)
    return torch.tensor(values, dtype=torch.float32, device=tensor.device)


def backward(*outputs):
    sum((output * weights(output)).sum() for output in outputs).backward()


def host(tensor):
    return tensor.detach().cpu().numpy()


def assert_near(found, expected, tolerance=GRADIENT_TOLERANCE):
    found, expected = (host(x) if torch.is_tensor(x) else x for x in (found, expected))
    assert found.shape == expected.shape
    assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


def test_values_and_gradients_match_the_oracles(place):
    given = inputs(place, (COUNT, 16, 3))
    given["backgrounds"] = torch.tensor(
        [[0.1, 0.2, 0.3], [1, 0, 0.5]], device=place
    ).requires_grad_()
    picture, alpha, _ = render(
        given, sh_degree=2, render_mode="RGB+ED", rasterize_mode="antialiased"
    )
    backward(picture, alpha)
    assert picture.is_contiguous() and alpha.is_contiguous()

    value = {name: host(tensor).astype(float) for name, tensor in given.items()}
    grey = np.full((COUNT, 3), 0.5)
    arrays = value["means"], np.log(value["scales"]), value["quats"], value["opacities"]
    arrays += grey, value["colors"]
    params = rs.BackwardParams(rs.RenderParams(WIDTH, HEIGHT, "ewa_antialiased"), sh_band=2)
    gradients = []
    for view in range(2):
        camera = rs.Camera.from_matrices(value["viewmats"][view], value["Ks"][view])
        meta = rs.render_meta(camera, params.render, value["backgrounds"][view])
        rgba, depth = render_arrays(arrays, meta, params)
        assert_near(picture[view], np.dstack([rgba[..., :3], depth]), 1e-5)
        assert_near(alpha[view], rgba[..., 3:], 1e-5)
        seed = host(weights(picture)[view])
        d_rgba = np.dstack([seed[..., :3], host(weights(alpha)[view])])
        gradients.append(backward_reference(arrays, meta, d_rgba, params, seed[..., 3]))
    d_means, d_log_scales, d_quats, d_opacities, _, d_sh, d_meta = map(
        np.array, zip(*gradients, strict=True)
    )
    assert_near(given["means"].grad, d_means.sum(0))
    assert_near(given["scales"].grad, d_log_scales.sum(0) / value["scales"])
    assert_near(given["quats"].grad, d_quats.sum(0))
    assert_near(given["opacities"].grad, d_opacities.sum(0))
    assert_near(given["colors"].grad, d_sh.sum(0))
    assert_near(given["viewmats"].grad, d_meta[:, VIEWMAT].reshape(2, 4, 4))
    assert_near(given["Ks"].grad[:, [0, 1, 0, 1], [0, 1, 2, 2]], d_meta[:, PINHOLE])
    assert_near(given["backgrounds"].grad, d_meta[:, BACKGROUND])


def test_features_blend_linearly_and_are_not_clamped(place):
    """With a splat's depth and -1 among the features, the result holds depth and -alpha."""
    given = inputs(place, (COUNT, 5), cameras=1)
    z = given["means"] @ given["viewmats"][0, 2, :3] + given["viewmats"][0, 2, 3]
    features = torch.column_stack([given["colors"], z, -torch.ones_like(z)])
    picture, alpha, _ = render(given | {"colors": features}, render_mode="RGB+D")
    assert picture.shape == (1, HEIGHT, WIDTH, 8)
    assert_near(picture[..., 5], picture[..., 7], 1e-5)
    assert_near(picture[..., 6:7], -alpha, 1e-5)
    assert_near(render(given, render_mode="D")[0], picture[..., 7:], 1e-6)
    by_feature, by_depth = (
        torch.autograd.grad(picture[..., k].square().sum(), given["means"], retain_graph=True)[0]
        for k in (5, 7)
    )
    assert_near(by_feature, by_depth)
    (d_colors,) = torch.autograd.grad(picture[..., 4].sum(), given["colors"])
    assert_near((d_colors * given["colors"]).sum(), picture[..., 4].sum(), 1e-4)


def test_meta_in_both_layouts(place):
    results = []
    for packed in (False, True):
        given = inputs(place)
        picture, _, meta = render(given, packed=packed, absgrad=True)
        meta["means2d"].retain_grad()
        backward(picture)
        results.append(meta)
    dense, packed = results
    seen = (dense["radii"] > 0).all(-1)
    assert 0 < seen.sum() < seen.numel() and dense["gaussian_ids"] is None
    assert torch.equal(
        torch.stack([packed["camera_ids"], packed["gaussian_ids"]], 1), seen.nonzero()
    )
    for key in ("radii", "means2d", "depths", "conics", "opacities"):
        assert torch.equal(dense[key][seen], packed[key])
    assert_near(packed["means2d"].grad, dense["means2d"].grad[seen])
    assert_near(packed["means2d"].absgrad, dense["means2d"].absgrad[seen])
    assert (dense["means2d"].absgrad >= dense["means2d"].grad.abs() - 1e-4).all()

    views = given["viewmats"]
    points = (given["means"] @ views[:, :3, :3].mT + views[:, None, :3, 3]) @ given["Ks"].mT
    assert_near(packed["means2d"], (points[..., :2] / points[..., 2:])[seen], 1e-5)
    assert_near(packed["depths"], points[..., 2][seen], 1e-5)
    with pytest.raises(rs.RlxError, match="means2d"):
        dense["means2d"].sum().backward()


def test_culling_options(place):
    given = inputs(place)
    every = render(given, packed=False)[2]
    kept = render(given, packed=False, near_plane=3, far_plane=5, radius_clip=4.5)[2]
    expected = (every["radii"].amax(-1) > 4.5) & (every["depths"] >= 3) & (every["depths"] <= 5)
    assert expected.any() and torch.equal(kept["radii"][..., 0] > 0, expected)


def test_a_sharp_splat_with_no_blur(place):
    """A Gaussian too thin to be stepped down a column, centred on the last row of a tile."""
    given = inputs(place, (1, 3), cameras=1, count=1)
    with torch.no_grad():
        given["viewmats"][0], given["opacities"][0], given["scales"][0] = torch.eye(4), 0.8, 1e-3
        given["means"][0] = torch.tensor([0.5 / 60, 3.5 / 64, 1])
    alpha = render(given, eps2d=0)[1]
    assert alpha[0, 27, 33].item() == pytest.approx(0.8, abs=1e-4)
    assert alpha.count_nonzero() == 1


def test_batches_strides_streams_and_renders_that_wait(place):
    given = inputs(place, (2, COUNT, 3))
    picture = render(given)[0]
    backward(picture)

    leaves = inputs(place, (2, COUNT, 3))
    with torch.cuda.stream(torch.cuda.Stream() if place == "cuda" else None):
        if place == "cuda":
            torch.cuda.synchronize()
            torch.cuda._sleep(10**8)  # kernels that did not wait would find no inputs
        twice = {name: torch.stack([x, x], -1).movedim(-1, 0) for name, x in leaves.items()}
        batched = render(twice)[0]
        other = render(leaves | {"means": leaves["means"] + 1})[0]
        batched = batched.clone()
        ((batched[1] * weights(picture)).sum() + 0 * other.sum()).backward()
    if place == "cuda":
        torch.cuda.synchronize()
    assert torch.equal(batched[0], picture) and torch.equal(batched[1], picture)
    for name, leaf in leaves.items():
        assert_near(leaf.grad, given[name].grad)


def test_no_splats(place):
    given = inputs(place, (0, 3), count=0)
    picture, alpha, meta = render(given, backgrounds=torch.ones(2, 3, device=place))
    backward(picture)
    assert (picture == 1).all() and not alpha.any() and meta["radii"].shape == (0, 2)
    assert given["means"].grad.shape == (0, 3)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("camera_model", "fisheye"),
        ("sparse_grad", True),
        ("with_ut", True),
        ("covars", torch.zeros(COUNT, 3, 3)),
        ("render_mode", "RGBA"),
        ("rasterize_mode", "fancy"),
        ("sh_degree", 4),
        ("eps2d", -1),
        ("quats", torch.zeros(COUNT, 3)),
        ("opacities", torch.zeros(COUNT, dtype=torch.float64)),
        ("colors", torch.zeros(COUNT + 1, 3)),
        ("backgrounds", torch.zeros(2, 4)),
    ],
)
def test_errors_name_the_argument(name, value):
    with pytest.raises(rs.RlxError, match=name):
        render(inputs("cpu") | {name: value})


@pytest.mark.parametrize(
    ("colors", "options"),
    [
        ((COUNT, 3), {}),
        ((2, COUNT, 3), {"packed": True, "absgrad": True}),
        ((COUNT, 16, 3), {"sh_degree": 3, "backgrounds": 3, "absgrad": True}),
        (
            (COUNT, 16, 3),
            {"sh_degree": 2, "render_mode": "RGB+ED", "rasterize_mode": "antialiased"},
        ),
        ((COUNT, 7), {"backgrounds": 7, "render_mode": "RGB+D"}),
        ((COUNT, 1), {}),
        ((COUNT, 3), {"render_mode": "D"}),
        ((COUNT, 3), {"render_mode": "ED"}),
        ((COUNT, 3), {"near_plane": 3, "far_plane": 5, "radius_clip": 4.5}),
        ((COUNT, 3), {"eps2d": 0.05}),
    ],
)
def test_against_gsplat_on_cuda(colors, options):
    gsplat = pytest.importorskip("gsplat")
    results = []
    for function in (rasterization, gsplat.rasterization):
        given, chosen = inputs("cuda", colors), {"packed": False} | options
        given["Ks"].requires_grad_(False)
        if channels := chosen.pop("backgrounds", 0):
            given["backgrounds"] = weights(torch.empty(2, channels, device="cuda")).requires_grad_()
        picture, alpha, meta = render(given, function, **chosen)
        meta["means2d"].retain_grad()
        backward(picture, alpha)
        gradients = {
            name: x.grad for name, x in given.items() if x.grad is not None and x.grad.any()
        }
        gradients["viewmats"] = gradients["viewmats"][:, :3]
        for name in ("grad", "absgrad")[: 1 + chosen.get("absgrad", False)]:
            values = getattr(meta["means2d"], name)
            if chosen["packed"]:
                place = meta["camera_ids"], meta["gaussian_ids"]
                values = values.new_zeros(2, COUNT, 2).index_put(place, values)
            gradients[name] = values
        results.append((torch.cat([picture, alpha], -1), gradients))
    (ours, gradients), (theirs, expected) = results
    assert (ours - theirs).abs().mean() < GSPLAT_MEAN_TOLERANCE
    assert gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        assert_near(gradient, expected[name], GSPLAT_GRADIENT_TOLERANCE)

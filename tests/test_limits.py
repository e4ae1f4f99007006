"""The largest images and scenes: right, or quickly refused."""

import sys

import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat import parity
from rlx_splat.kernels.splat import rasterizer
from rlx_splat.params import MAX_IMAGE_SIDE
from rlx_splat.scenes import make_case
from tests.samples import random_scene

AHEAD = rs.Camera.look_at((0, 0, -4), (0, 0, 0), (0, -1, 0), 40)

capped = pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")


def assert_close(image, expected):
    mean, p999 = parity.image_errors(image, expected)
    assert mean <= parity.IMAGE_MEAN_TOLERANCE and p999 <= parity.IMAGE_P999_TOLERANCE


def giants(count):
    """Faint splats that each cover the whole picture."""
    scene = random_scene(count, degree=0)
    scene.scales[:], scene.opacities[:] = 3, 0.02
    return scene


@pytest.mark.parametrize(
    ("width", "height"), [(7680, 4320), (MAX_IMAGE_SIDE, 3), (3, MAX_IMAGE_SIDE)]
)
def test_the_largest_images(device, width, height):
    """A few small splats in each corner; the oracle draws only those corners."""
    side = np.array([min(width, 40), min(height, 40)])
    corners = np.array([(0, 0), (0, 1), (1, 0), (1, 1)]) * ((width, height) - side)
    scene, focal = random_scene(40, degree=0), 20_000
    pixels = corners.repeat(10, axis=0) + (scene.positions[:, :2] + 1) / 2 * side
    depths = 4 + scene.positions[:, 2:]
    scene.positions[:] = np.hstack([(pixels - (width / 2, height / 2)) / focal * depths, depths])
    scene.scales[:] -= 3

    def camera(left, top):
        lens = [[focal, 0, width / 2 - left], [0, focal, height / 2 - top], [0, 0, 1]]
        return rs.Camera.from_matrices(np.eye(4), lens)

    image = rs.render(scene, camera(0, 0), rs.RenderParams(width, height), (0, 0.5, 0), device)
    assert image[height // 2, width // 2].tolist() == [0, 0.5, 0, 0]
    for left, top in corners:
        window = camera(left, top), rs.RenderParams(*side.tolist()), (0, 0.5, 0)
        expected = rs.render_reference(scene, *window)
        assert expected[..., 3].mean() > 0.1
        assert_close(image[top : top + side[1], left : left + side[0]], expected)


def test_more_splats_than_float32_can_count(device):
    """All but a few at each end have no opacity."""
    few, count = random_scene(40, degree=0), (1 << 24) + 1001
    places = np.r_[:20, count - 20 : count]
    arrays = [np.zeros((count, *array.shape[1:]), np.float32) for array in few.arrays()]
    for array, values in zip(arrays, few.arrays(), strict=True):
        array[places] = values
    size = rs.RenderParams(48, 32)
    image = rs.render(rs.GaussianScene(*arrays), AHEAD, size, device=device)
    assert_close(image, rs.render_reference(few, AHEAD, size))


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_gradients_past_32_bit_indices(device, monkeypatch):
    """A small scene, handled as those over 44 million splats are. Shaders hold none so large."""
    monkeypatch.setattr(rasterizer, "MOST_ELEMENTS", 0)
    result = parity.Expectation(make_case("sh3")).check(device)
    assert result.status == "pass", result.message


def test_an_image_past_the_limit():
    with pytest.raises(rs.RlxError, match=f"width.*{MAX_IMAGE_SIDE}"):
        rs.RenderParams(MAX_IMAGE_SIDE + 1, 1)


def test_more_than_2_to_the_31_splat_tile_pairs(device):
    with pytest.raises(rs.RlxError, match=r"needs [\d,]{13,} list entries.*GiB"):
        rs.render(giants(300_000), AHEAD, rs.RenderParams(7680, 4320), device=device)
    scene, size = giants(20), rs.RenderParams(40, 30)
    assert_close(
        rs.render(scene, AHEAD, size, device=device), rs.render_reference(scene, AHEAD, size)
    )


@capped
@pytest.mark.parametrize(
    "call",
    [
        "rs.render(scene, camera, rs.RenderParams(16384, 16384), device='cpu')",
        "rs.render(scene, camera, rs.RenderParams(8192, 6000), device='cpu')",
        "rs.load_scene('sparse.splat')",
        "rs.load_scene('sparse.ply')",
    ],
)
def test_running_out_of_memory_is_a_clear_error(python, tmp_path, call):
    """With a gigabyte to spare; and the process can still render afterwards."""
    rs.save_scene(random_scene(1, degree=0), tmp_path / "sparse.ply")
    header = (tmp_path / "sparse.ply").read_bytes().replace(b"vertex 1\n", b"vertex 50000000\n")
    for name, start in (("sparse.ply", header), ("sparse.splat", b"")):
        with open(tmp_path / name, "wb") as file:
            file.write(start)
            file.truncate(4 << 30)
    program = f"""import resource, rlx_splat as rs
scene, camera = rs.make_parity_scene(), rs.parity_camera()
small = lambda: rs.render(scene, camera, rs.RenderParams(8, 8), device='cpu').tolist()
before = small()
used = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
try:
    {call}
except rs.RlxError as error:
    print(error)
assert small() == before"""
    process = python("-c", program, timeout=120)
    assert process.returncode == 0, process.stderr
    assert "memory" in process.stdout

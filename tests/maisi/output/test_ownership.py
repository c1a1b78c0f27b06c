import gzip

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from monai_trt.maisi import MaisiError, generate
from tests.maisi.tiny import torso, write_mask

FOREIGN = {
    "volume": lambda file: write_mask(file, torso()),
    "picture": lambda file: Image.new("L", (2, 2)).save(file),
    "json": lambda file: file.write_text('{"settings": {}}'),
    "text": lambda file: file.write_text("notes"),
    "packed": lambda file: file.write_bytes(gzip.compress(b"notes")),
    "deep": lambda file: file.write_text("[" * 100_000),
    "link": lambda file: file.symlink_to("absent"),
    "folder": lambda file: file.mkdir(),
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("image_1.nii.gz", kind) for kind in ("volume", "text", "packed", "link", "folder")),
        ("label_0.nii.gz", "volume"),
        ("preview_0.png", "picture"),
        ("report.json", "json"),
        ("report.json", "text"),
        ("report.json", "deep"),
    ],
)
def test_a_foreign_file_is_refused_before_any_network_is_made(sampler, tmp_path, name, kind):
    FOREIGN[kind](tmp_path / name)
    model = sampler(image_only=True)
    with pytest.raises(MaisiError, match=f"{name} is not monai-trt's.*--output"):
        generate(model, tmp_path, samples=2)
    assert "networks" not in vars(model)
    assert {file.name for file in tmp_path.iterdir()} == {name, "tiny.json"}


def test_a_mask_is_never_replaced_even_if_we_wrote_it(sampler, tmp_path):
    generate(sampler(), out := tmp_path / "out")
    (link := tmp_path / "link.nii.gz").symlink_to(out / "label_0.nii.gz")
    for mask, message in ((out, "holds the masks"), (link, "is a mask of this run")):
        with pytest.raises(MaisiError, match=message):
            generate(sampler(mask=mask), out)
    generate(sampler(mask=link), out, seed=1)


@pytest.mark.parametrize("name", ["label_0.nii.gz", "image_0.nii.gz"])
def test_an_edited_volume_is_kept(sampler, tmp_path, name):
    generate(sampler(), out := tmp_path / "out")
    volume = nib.load(out / name)
    voxels = np.array(volume.dataobj)
    voxels[:4, :4] = 26
    nib.Nifti1Image(voxels, volume.affine, volume.header).to_filename(out / name)

    assert [sample["skipped"] for sample in generate(sampler(), out, samples=2)["samples"]] == [True, False]
    for other in ({"steps": 1}, {"image_only": True}):
        with pytest.raises(MaisiError, match=f"{name} was changed.*Move it"):
            generate(sampler(**other), out)
    np.testing.assert_array_equal(nib.load(out / name).dataobj, voxels)


@pytest.mark.parametrize("kept", [0, 40, -20])
def test_our_own_truncated_files_are_replaced_with_a_warning(sampler, tmp_path, caplog, kept):
    generate(model := sampler(), out := tmp_path / "out")
    for file in out.iterdir():
        file.write_bytes(file.read_bytes()[:kept])
    assert not generate(model, out)["samples"][0]["skipped"]
    assert "Replacing 1 of the samples" in caplog.text

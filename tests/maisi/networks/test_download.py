import huggingface_hub
import pytest

from monai_trt.maisi import MaisiError
from tests.maisi.tiny import checkpoints, save_checkpoints


def test_only_what_is_missing_is_fetched(sampler, tiny, tmp_path, monkeypatch):
    published, fetched = checkpoints(tiny), []

    def hub(repository, name, local_dir):
        fetched.append((repository, name))
        folder, _, file = name.partition("/")
        save_checkpoints(local_dir / folder, {file: published[file]})

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub)
    weights = save_checkpoints(tmp_path / "weights", {"autoencoder_v1.pt": published["autoencoder_v1.pt"]})
    for _ in range(2):
        assert sampler(weights=weights, download=True).networks.scale_factor == 1.25
    assert fetched == [
        ("nvidia/NV-Generate-CT", f"models/{network}_3d_rflow-ct.pt") for network in ("controlnet", "diff_unet")
    ]


def test_a_failure_says_where_to_fetch_the_file_by_hand(sampler, tmp_path, monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(MaisiError, match=r"no route.*huggingface.co/nvidia/NV-Generate-CT into .*cache.weights"):
        sampler(download=True, cache=tmp_path / "cache").sample()

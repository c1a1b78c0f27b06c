"""Compare engines with PyTorch in fp32, on trained weights. docs/accuracy.md describes each part."""

import argparse
import json
import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import accuracy_data
import torch
from accuracy_data import CLASSIFIER
from monai.inferers import sliding_window_inference
from monai.networks.nets import SegResNet
from torch import nn
from torch.nn import functional as F
from train_demo import HU_SPAN, Demo, phantom_labels
from training import train

from monai_trt import release, status, trt_compile
from monai_trt.diagnostics.measuring import without_tf32
from monai_trt.maisi.networks.demo import DEMO_WEIGHTS, load_demo_weights

logger = logging.getLogger(__name__)

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DICE_TARGET = 0.995
TISSUES = {"grey_matter": 1, "white_matter": 2}
PATCH = 64  # voxels a side, in training and in inference
SCAN_NOISE = 0.04  # of the brightest voxel; the template is an average, and far cleaner than a scan

Figures = dict[str, Any]


@torch.no_grad()
def compare(
    networks: dict[str, nn.Module],
    run: Callable[[], torch.Tensor],
    score: Callable[[torch.Tensor, torch.Tensor], Figures],
) -> Figures:
    """`score(result, result in fp32)` for `run` in fp32, under autocast, and with `networks` in engines."""
    with without_tf32():
        exact = run()
    figures = {"fp32": score(exact, exact)}
    if DEVICE.type == "cuda":
        with torch.autocast("cuda", torch.float16):
            rounded = run()
        figures["autocast"] = score(rounded.float(), exact)

    with tempfile.TemporaryDirectory() as cache:
        for name, network in networks.items():
            trt_compile(network, f"{cache}/{name}")
        figures["engines"] = score(run(), exact)
        figures["status"] = {name: engine_record(name, network) for name, network in networks.items()}
        for network in networks.values():
            release(network)
    return figures


def engine_record(name: str, network: nn.Module) -> Figures:
    (record,) = status(network)
    if record.fallback_calls or not record.engine_calls:
        raise RuntimeError(f"{name} did not always run in an engine: {record}")
    return {field: getattr(record, field) for field in ("backend", "precision", "error", "engine_calls")}


def measure_demo(args: argparse.Namespace) -> Figures:
    demo = Demo(DEVICE, seed=0)
    demo.scale_factor = load_demo_weights(demo, args.demo_weights)
    labels = phantom_labels(64, DEVICE)

    def sample(seed: int) -> torch.Tensor:
        torch.manual_seed(seed)
        return demo.sample(labels)

    def score(images: torch.Tensor, exact: torch.Tensor) -> Figures:
        error = (images - exact).abs()
        rms = error.square().mean().sqrt()
        return {
            "psnr_db": (20 * torch.log10(HU_SPAN / rms)).item() if rms > 0 else None,
            "rms_error_hu": rms.item(),
            "mean_error_hu": error.mean().item(),
            "mean_error_hu_in_body": error[(labels > 0).expand_as(error)].mean().item(),
            "max_error_hu": error.max().item(),
            "image_deviation_hu": images.std().item(),
        }

    networks = {"controlnet": demo.controlnet, "unet": demo.diffusion_unet, "decoder": demo.autoencoder.decoder}
    return compare(networks, lambda: torch.cat([sample(seed) for seed in range(4)]), score)


def train_segmenter(scan: torch.Tensor, tissues: torch.Tensor, seconds: float) -> nn.Module:
    network = SegResNet(init_filters=16, out_channels=1 + len(TISSUES)).to(DEVICE)

    def random_patch() -> tuple[slice, ...]:
        corner = (int(torch.randint(side - PATCH + 1, ())) for side in scan.shape)
        return tuple(slice(start, start + PATCH) for start in corner)

    def batch_loss() -> torch.Tensor:
        patches = [random_patch(), random_patch()]
        inputs, targets = (torch.stack([volume[patch] for patch in patches]) for volume in (scan, tissues))
        return F.cross_entropy(network(inputs[:, None] + SCAN_NOISE * torch.randn_like(inputs[:, None])), targets)

    train("segmentation", network.parameters(), batch_loss, seconds, 3e-3)
    return network.eval()


def dice(first: torch.Tensor, second: torch.Tensor) -> dict[str, float]:
    masks = {name: (first == label, second == label) for name, label in TISSUES.items()}
    return {name: (2 * (a & b).sum() / (a.sum() + b.sum()).clamp(min=1)).item() for name, (a, b) in masks.items()}


def measure_segmentation(args: argparse.Namespace) -> Figures:
    scan, tissues = (volume.to(DEVICE) for volume in accuracy_data.read_template(args.data))
    # The back half trains and the front half tests. Left and right would not do: the template is symmetric.
    (back, front), (back_tissues, front_tissues) = scan.chunk(2, dim=1), tissues.chunk(2, dim=1)
    noisy = (front + SCAN_NOISE * torch.randn_like(front))[None, None]
    network = train_segmenter(back, back_tissues, args.seconds)

    def segment() -> torch.Tensor:
        logits: Any = sliding_window_inference(noisy, PATCH, 1, network)
        return logits[0].argmax(0)

    def score(found: torch.Tensor, exact: torch.Tensor) -> Figures:
        return {
            "dice_with_fp32": dice(found, exact),
            "dice_with_labels": dice(found, front_tissues),
            "changed_voxels": int((found != exact).sum()),
        }

    figures = compare({"segresnet": network}, segment, score)
    met = min(figures["engines"]["dice_with_fp32"].values()) >= DICE_TARGET
    return {**figures, "voxels": front.numel(), "passed": met}


def random_crop(photograph: torch.Tensor, size: int) -> torch.Tensor:
    """A square of at least a third of the shorter side, resized."""
    shorter = min(photograph.shape[1:])
    side = int(torch.randint(shorter // 3, shorter + 1, ()))
    top, left = (int(torch.randint(length - side + 1, ())) for length in photograph.shape[1:])
    square = photograph[None, :, top : top + side, left : left + side]
    return F.interpolate(square, size, mode="bicubic", antialias=True).clamp(0, 1)


def measure_classifier(args: argparse.Namespace) -> Figures:
    import timm

    network = timm.create_model(CLASSIFIER)
    network.load_state_dict(accuracy_data.read_classifier(args.data))
    network.to(DEVICE).eval()
    config = network.pretrained_cfg
    mean, deviation = (torch.tensor(config[key], device=DEVICE)[:, None, None] for key in ("mean", "std"))
    batches = [
        (torch.cat([random_crop(photograph.to(DEVICE), 224) for _ in range(args.crops)]) - mean) / deviation
        for photograph in accuracy_data.read_photographs(args.data)
    ]

    def score(logits: torch.Tensor, exact: torch.Tensor) -> Figures:
        changed = logits.argmax(1) != exact.argmax(1)
        best, second = exact.topk(2).values.unbind(1)
        return {
            "top1_agreement": 1 - changed.float().mean().item(),
            "fp32_margins_where_changed": (best - second)[changed].tolist(),
            "max_logit_error": (logits - exact).abs().max().item(),
            "distinct_classes": len(logits.argmax(1).unique()),
            "mean_confidence": logits.softmax(1).amax(1).mean().item(),
        }

    figures = compare({"resnet18": network}, lambda: torch.cat([network(batch) for batch in batches]), score)
    return {**figures, "crops": sum(map(len, batches))}


PARTS = {"demo": measure_demo, "segmentation": measure_segmentation, "classifier": measure_classifier}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--output", type=Path, default=Path("output/accuracy.json"))
    parser.add_argument("--save-data", type=Path, metavar="DIR", help="only gather the data, for an offline host")
    parser.add_argument("--data", type=Path, metavar="DIR", help="read what --save-data wrote, and download nothing")
    parser.add_argument("--demo-weights", type=Path, default=DEMO_WEIGHTS, help="a demo.pt from train_demo.py")
    parser.add_argument("--seconds", type=float, default=20, help="the time for training the segmentation network")
    parser.add_argument("--crops", type=int, default=64, help="crops of each photograph")
    args = parser.parse_args(argv)
    if args.save_data:
        accuracy_data.gather(args.parts, args.save_data)
        return 0

    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "cpu"
    results: Figures = {"device": device, "torch": torch.__version__}
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        if args.data is None:
            args.data = Path(scratch)
            accuracy_data.gather(args.parts, args.data)
        for part in args.parts:
            torch.manual_seed(0)
            try:
                results[part] = {"passed": True, **PARTS[part](args)}
            except Exception as error:  # the other parts are still worth having
                logger.exception("%s failed", part)
                results[part] = {"passed": False, "error": str(error)}
            logger.info("%s: %s", part, json.dumps(results[part]))
            args.output.write_text(json.dumps(results, indent=2))
    return 0 if all(results[part]["passed"] for part in args.parts) else 1


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s")
    for name in (__name__, "training"):
        logging.getLogger(name).setLevel(logging.INFO)
    raise SystemExit(main())

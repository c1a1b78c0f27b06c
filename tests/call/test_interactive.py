"""Programs whose sizes change with every call stop building after the first few."""

import torch
from monai.apps.detection.networks.retinanet_detector import RetinaNetDetector
from monai.apps.detection.networks.retinanet_network import RetinaNet
from monai.apps.detection.utils.anchor_utils import AnchorGeneratorWithAnchorShape
from monai.networks.blocks.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool
from monai.networks.nets import SegResNetDS2
from monai.networks.nets.vista3d import VISTA3D, ClassMappingClassify, PointMappingSAM
from torch import nn

from monai_trt import status
from tests.helpers import DEVICE, assert_same, check, rand, record, unhooked


def test_vista3d_with_more_and_more_clicks_and_classes(hook):
    encoder = SegResNetDS2(in_channels=1, blocks_down=(1, 1), norm="instance", out_channels=8, init_filters=8)
    model = VISTA3D(encoder, ClassMappingClassify(8, 8, use_mlp=True), PointMappingSAM(8, n_classes=8))
    del model.point_head.transformer.layers[1:]
    hook(model, ["image_encoder.encoder", "class_head", "point_head.transformer"])
    image, points = rand(1, 1, 8, 8, 8), 7 * torch.rand(1, 9, 3, device=DEVICE)
    labels = torch.arange(9, device=DEVICE)[None] % 2
    for count in range(1, 10):
        check(model, image, point_coords=points[:, :count], point_labels=labels[:, :count], _engines=2)
    for count in (2, 3, 7, 4):
        check(model, image, class_vector=torch.arange(count, device=DEVICE)[:, None], _engines=2)
    builds = {each.name: each.builds for each in status(model)}
    assert builds == {"image_encoder.encoder": 1, "class_head": 2, "point_head.transformer": 2}


class Features(nn.Module):
    out_channels = 8

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv3d(1, 4, 3, (2, 2, 1), 1), nn.Conv3d(4, 4, 3, 2, 1)
        self.pyramid = FeaturePyramidNetwork(3, [4, 4], 8, LastLevelMaxPool(3))

    def forward(self, x):
        x = self.first(x)
        return self.pyramid({"0": x, "1": self.second(x)})


def test_a_detector_on_scans_of_many_sizes(hook):
    network = RetinaNet(3, 1, 1, Features(), size_divisible=[8, 8, 4])
    for head in (network.classification_head, network.regression_head):
        head.conv = head.conv[:3]
    nn.init.normal_(network.classification_head.cls_logits.weight)  # so that no two boxes tie

    def detector(network):
        made = RetinaNetDetector(network, AnchorGeneratorWithAnchorShape([1, 2, 4], [[4, 4, 4]])).eval()
        made.set_box_selector_parameters(score_thresh=0.0, topk_candidates_per_level=2)
        return made

    ours, theirs = detector(hook(network)), detector(unhooked(network))
    sizes = [(20, 17, 9), (30, 12, 14), (9, 41, 6), (33, 33, 21), (16, 24, 30), (50, 10, 10)]
    for size in sizes:
        scan = rand(1, *size)
        with torch.no_grad():
            (found,), (expected,) = ours([scan]), theirs([scan])
        assert len(expected["boxes"])
        assert_same(found, expected)
    assert (record(network).builds, record(network).engine_calls) == (2, len(sizes))

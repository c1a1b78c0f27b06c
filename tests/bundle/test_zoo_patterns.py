"""Each way in which the model zoo's overlays call `trt_compile`."""

import pytest

from tests.bundle.conftest import DIFFUSION, FROM_MONAI, SEGMENTATION

WHOLE_IMAGES = {"inferer": {"_target_": "SimpleInferer"}}


def test_sliding_windows_share_one_engine_and_weights_are_loaded_after_hooking(bundle):
    bundle.write(
        SEGMENTATION | {"handlers": [], "initialize": ["$@loader(@evaluator)"]},
        FROM_MONAI
        | {
            "trt_args": {"dynamic_batchsize": "$[1, @inferer#sw_batch_size, @inferer#sw_batch_size]"},
            "network": "$trt_compile(@network_def.to('cpu'), @checkpoint, args=@trt_args)",
        },
    )
    assert bundle.run_and_compare().table == {"network": ("engine", 1, 0, 4, 0)}


def test_a_range_of_one_size(bundle):
    hook = "$trt_compile(@network_def, @checkpoint, args={'dynamic_batchsize': [1, 1, 1]})"
    bundle.write(SEGMENTATION | {"sw_batch_size": 1}, FROM_MONAI | {"network": hook})
    assert bundle.run_and_compare().table == {"network": ("engine", 1, 0, 12, 0)}


def test_a_classifier_with_no_options_and_one_changed_import(bundle):
    classifier = {"_target_": "Classifier", "in_shape": [1, 24, 16], "classes": 3, "channels": [2], "strides": [2]}
    bundle.write(
        SEGMENTATION | WHOLE_IMAGES | {"network_def": classifier},
        {"+imports": ["$from monai_trt import trt_compile"], "network": "$trt_compile(@network_def, @checkpoint)"},
    )
    assert bundle.run_and_compare().table == {"network": ("engine", 1, 0, 2, 0)}


def test_output_names_in_another_order_than_the_models_dict(bundle):
    options = {"output_names": ["distance", "nucleus", "kind"], "dynamic_batchsize": [1, 4, 4]}
    bundle.write(
        SEGMENTATION | {"network_def": "$parts.Branches()"},
        FROM_MONAI | {"trt_args": options, "network": "$trt_compile(@network_def, @checkpoint, args=@trt_args)"},
    )
    assert bundle.run_and_compare().table == {"network": ("engine", 1, 0, 4, 0)}


@pytest.mark.parametrize(("flag", "prompt"), [("false", [1]), ("true", [1]), ("true", [1, 3])])
def test_one_network_hooked_twice_by_submodule(bundle, flag, prompt):
    bundle.write(
        SEGMENTATION | WHOLE_IMAGES | {"network_def": f"$parts.Prompted({prompt})"},
        FROM_MONAI
        | {
            "with_head": False,
            "head_args": {"dynamic_batchsize": [1, 1, 4], "fallback": "$True"},
            "trunk": "$trt_compile(@network_def, @checkpoint, submodule=['image_encoder.encoder'])",
            "network": "$trt_compile(@trunk, @checkpoint, @head_args, ['class_head']) if @with_head else @trunk",
        },
    )
    result = bundle.run_and_compare("--with_head", flag)
    assert result.table["network.image_encoder.encoder"] == ("engine", 1, 0, 2, 0)
    assert result.table.get("network.class_head") == (("engine", 1, 0, 2, 0) if flag == "true" else None)


def test_an_autoencoder_whose_forward_never_runs_is_pointed_out_and_the_advice_works(bundle):
    hooks = {
        "diffusion": "$trt_compile(@network_def, 'diffusion.pt')",
        "autoencoder": "$trt_compile(@autoencoder_def, 'autoencoder.pt')",
    }
    bundle.write(DIFFUSION, FROM_MONAI | hooks)
    result = bundle.run_and_compare()
    assert result.table == {"diffusion": ("engine", 1, 0, 3, 0), "autoencoder": ("pending", 0, 0, 0, 0)}
    assert "autoencoder was hooked, but its forward() was never called" in result.out
    assert "--trt autoencoder.decoder" in result.out

    result = bundle.run_and_compare("--trt", "autoencoder.decoder")
    assert result.table["diffusion"] == ("engine", 0, 1, 3, 0)
    assert result.table["autoencoder.decoder"] == ("engine", 1, 0, 1, 0)
    assert "never called" not in result.out

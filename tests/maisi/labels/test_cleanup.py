import pytest
import torch

from monai_trt.maisi.labels.cleanup import clean_up
from tests.maisi.tiny import torso

LIVER, LUNG, BODY, LUNG_TUMOUR, LIVER_TUMOUR = 1, 30, 200, 23, 26


@pytest.fixture
def sound():
    return torch.from_numpy(torso((24, 24, 24)))


def test_a_sound_mask_stays_as_it_is(sound):
    assert torch.equal(clean_up(sound, LIVER_TUMOUR), sound)


def test_specks_stray_pieces_holes_and_vessels_are_mended(sound):
    flawed = sound.clone()
    flawed[0, 0, 0] = BODY
    flawed[16:18, 16:18, 16:18] = LIVER
    flawed[6, 8, 11] = BODY
    flawed[5, 5, 2:5] = 25
    assert torch.equal(clean_up(flawed, LIVER_TUMOUR), sound)


def test_only_the_tumour_that_was_asked_for_stays(sound):
    sound[5:8, 6:9, 10:13] = LUNG_TUMOUR
    expected = sound.masked_fill(sound == LIVER_TUMOUR, LIVER)
    sound[18, 18, 18] = LUNG_TUMOUR
    assert torch.equal(clean_up(sound, LUNG_TUMOUR) == LUNG_TUMOUR, expected == LUNG_TUMOUR)
    assert torch.equal(clean_up(sound, LUNG_TUMOUR) == LIVER, expected == LIVER)
    assert not {LUNG_TUMOUR, LIVER_TUMOUR} & set(clean_up(sound, None).unique().tolist())


def test_a_lung_grows_around_its_tumour(sound):
    sound[8:10, 6:9, 10:13] = LUNG_TUMOUR  # at the lung's edge
    assert clean_up(sound, LUNG_TUMOUR)[9:13, 7, 11].tolist() == [LUNG_TUMOUR, LUNG, LUNG, BODY]


def test_bowel_that_is_cut_off_from_the_stomach_goes(sound):
    sound[14:20, 4:8, 2:8], sound[14:20, 8:12, 2:8] = 12, 62
    flawed = sound.clone()
    flawed[14:17, 16:19, 16:19] = 62
    assert torch.equal(clean_up(flawed, LIVER_TUMOUR), sound)

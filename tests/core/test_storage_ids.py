import numpy as np

import tinyflux as fx


def test_owned_and_shared_storages_are_numbered_together():
    """Tapes know storages by id, so two with one id would share a gradient."""
    tensors = [make(np.ones(2)) for make in (fx.tensor, fx.asarray) * 2]
    ids = [x._id for x in tensors]
    assert ids == list(range(ids[0], ids[0] + 4))

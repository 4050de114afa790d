import pytest
import torch


@pytest.fixture(scope="session")
def transformers():
    module = pytest.importorskip("transformers")
    module.logging.set_verbosity_error()
    module.logging.disable_progress_bar()
    return module


@pytest.fixture(autouse=True)
def no_torch_gradients():
    with torch.no_grad():
        yield

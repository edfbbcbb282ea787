import os
from pathlib import Path

import pytest

# Idle XLA and BLAS threads spin on the cores that other test processes need.
os.environ.setdefault("PJRT_NPROC", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The directory of real data beside the checkout. These data may not be passed on."""
    if not SHARED.is_dir():
        if os.environ.get("ISDM_REQUIRE_SHARED"):
            pytest.fail(f"ISDM_REQUIRE_SHARED is set, but {SHARED} is not a directory")
        pytest.skip("needs the real data in ../shared")
    return SHARED

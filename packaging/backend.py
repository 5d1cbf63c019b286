"""maturin's build backend, with LIBTORCH pointed at the torch package unless it is set already."""

import importlib.util
import os

import maturin

TORCH = "torch==2.11.0"

build_sdist = maturin.build_sdist
prepare_metadata_for_build_wheel = maturin.prepare_metadata_for_build_wheel


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    return [*maturin.get_requires_for_build_wheel(config_settings), *([] if os.environ.get("LIBTORCH") else [TORCH])]


def build_wheel(wheel_directory: str, config_settings: object = None, metadata_directory: str | None = None) -> str:
    if not os.environ.get("LIBTORCH"):
        torch = importlib.util.find_spec("torch")
        if torch is None or not torch.submodule_search_locations:
            raise SystemExit(f"Tidepool builds against libtorch; run `pip install {TORCH}`, or set LIBTORCH")
        os.environ["LIBTORCH"] = torch.submodule_search_locations[0]
    return str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))

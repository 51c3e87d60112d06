"""A short script's `main`: run the scenario, and print FAIL, PASS or CANNOT TELL."""

import sys
import tempfile
import traceback
from pathlib import Path

from conformance.export.parts import hooks
from conformance.export.parts.client import Client
from conformance.export.parts.given import CHECK_USES, SETTINGS, SIZES
from conformance.export.parts.watching import Bug


def require_sizes(run: Client) -> None:
    """A pass means nothing if vLLM ran with other sizes than the scenario was made for."""
    for part in (run.config.cache_config, run.config.scheduler_config, run.config.model_config):
        for name in SIZES:
            if (actual := getattr(part, name, SETTINGS[name])) != SETTINGS[name]:
                raise RuntimeError(f"vLLM changed {name} from {SETTINGS[name]} to {actual}")


def main() -> int:
    try:
        with tempfile.TemporaryDirectory() as folder:
            run = Client(Path(folder))
            if "begin" in CHECK_USES:
                hooks.begin(run)
            if "watching_for_the_crash" in CHECK_USES:
                with hooks.watching_for_the_crash():
                    hooks.scenario(run)
                    run.wind_up()
            else:
                hooks.scenario(run)
                run.wind_up()
            if "at_end" in CHECK_USES:
                hooks.at_end(run)
            if SIZES:
                require_sizes(run)
    except Bug as bug:
        print(f"FAIL: {bug}")
        return 1
    except (Exception, SystemExit) as error:  # noqa: BLE001
        traceback.print_exc()
        print(f"CANNOT TELL: this script stopped on {error!r}")
        return 3
    print("PASS: the bug did not show")
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Sets the variables that let the job templates run unedited at a site."""

import os
import shlex

from stoker.site import site_file
from stoker.storage import load_checked_site

SET_BEFORE = "STOKER_ACTIVATED"  # names what the last activation set, so that the next can unset it


def variables(site_name: str) -> dict[str, str]:
    site = load_checked_site(site_name)
    keys = site.slurm.model_dump(exclude_none=True)
    slurm = {
        f"SBATCH_{'MEM_PER_NODE' if key == 'mem' else key.upper()}": value for key, value in keys.items()
    }
    return {"STOKER_SITE": str(site_file(site_name)), **slurm, SET_BEFORE: " ".join(slurm)}


def exports(site_name: str) -> str:
    """Returns shell commands that unset the last site's variables, and set this site's."""
    stale = [f"unset {shlex.quote(name)}" for name in os.environ.get(SET_BEFORE, "").split()]
    return "\n".join(
        stale + [f"export {name}={shlex.quote(value)}" for name, value in variables(site_name).items()]
    )

"""verl's settings as Hydra composes them, less its defaults, which stand where each is read."""

import os
import re
from pathlib import Path

from certify.config.tree import Places, Tree, read_file
from certify.core.errors import UsageError
from certify.core.maps import Key, nested
from certify.core.wording import shown
from certify.frameworks.base import Launch
from certify.frameworks.common.arguments import Arguments
from certify.frameworks.common.hydra import HydraRecipe

POLICY = "actor_rollout_ref"
# Every other section of verl's configs.
SECTIONS = (
    "algorithm",
    "async_training",
    "critic",
    "custom_reward_function",
    "data",
    "distillation",
    "global_profiler",
    "hydra",
    "ray_kwargs",
    "reward",
    "reward_model",
    "rollout",
    "sandbox_fusion",
    "skip",
    "trainer",
    "transfer_queue",
)
LAGGING = ("fully_async", "one_step_off")
SHIPPED = {
    f"{kind}ppo_{engine}trainer"
    for kind in ("", *(f"{name}_" for name in LAGGING))
    for engine in ("", "megatron_")
}
GROUP = "model_engine"
MAX_FILES = 64
COMPOSE = "Add `--cfg job > job.yaml` to the job's command, and name that file."


class VerlRecipe(HydraRecipe):
    framework, policy = "verl", (POLICY, GROUP)
    others = ("algorithm", "ray_kwargs", "trainer")

    def __init__(self, launch: Launch) -> None:
        super().__init__([], {}, {})
        self.lagging: tuple[str, str] | None = None  # An asynchronous trainer, and its place.
        self.engine: str | None = None
        arguments = Arguments(launch.arguments)
        self._notice(arguments.program, "the command")
        folder = arguments.take("--config-path", "-cp", "--config-dir", "-cd")
        name = arguments.take("--config-name", "-cn")
        # It chooses among the files, so it is needed before they are composed.
        for text in (*(it.text for it in arguments.words), *launch.overrides):
            if text.startswith(f"{GROUP}="):
                self.engine = text.partition("=")[2]
        if name:
            self._include(name, Path(folder or "."), (), "--config-name")
        if launch.path:
            self._compose(launch.path, launch.tree, launch.places, ())
            self.files.sort(key=lambda path: path != launch.path)
        for word in arguments.words:
            self.apply(word.text, word.place)

    def may_add(self, key: Key, sign: str) -> bool:
        return key[0] in (*self.policy, *SECTIONS)

    def _compose(self, path: Path, tree: Tree, places: Places, package: Key) -> None:
        if len(self.files) == MAX_FILES:
            raise UsageError(f"{path}: defaults go past the limit of {MAX_FILES} files. {COMPOSE}")
        self.files.append(path)
        entries, place = tree.get("defaults") or [], places.get(("defaults",), "")
        entries = entries if isinstance(entries, list) else [entries]
        groups = {k: v for it in entries if isinstance(it, dict) for k, v in it.items()}
        if engine := groups.get(f"override {GROUP}") or groups.get(GROUP):
            self._choose(str(engine), place)
        for entry in entries if "_self_" in entries else [*entries, "_self_"]:
            if entry == "_self_":
                own = {key: value for key, value in tree.items() if key != "defaults"}
                moved = {(*package, *key): it for key, it in places.items()}
                self.change(nested(package, own), moved, noted=False)
            elif isinstance(entry, dict):
                for group, name in entry.items():
                    self._group(group, name, path.parent, package, place)
            else:
                self._include(str(entry), path.parent, package, place)

    def _group(self, group: str, name: object, folder: Path, package: Key, place: str) -> None:
        """`group@package: name` puts the file group/name.yaml under that package."""
        home, _, under = group.partition("@")
        if home.removeprefix("override ") != GROUP and name is not None:
            file = f"{home}/{name}".replace(f"${{{GROUP}}}", self.engine or "dp")
            self._include(file, folder, (*package, *re.split(r"[./]", under or home)), place)

    def _include(self, entry: str, folder: Path, package: Key, place: str) -> None:
        name = entry.removesuffix(".yaml").lstrip("/")
        path = Path(os.path.normpath(folder / f"{name}.yaml"))
        self._notice(name if name in SHIPPED else "", place)
        if os.path.isfile(path):
            self._compose(path, *read_file(path), package)
        elif name not in SHIPPED:
            raise UsageError(f"{place} names {shown(entry)}, but there is no {path}. {COMPOSE}")
        elif "megatron" in name:
            self._choose("megatron", place)

    def _choose(self, engine: str, place: str) -> None:
        """The first choice is the outermost, and wins."""
        self.engine = self.engine or engine
        self.change({GROUP: self.engine}, {(GROUP,): self.places.get((GROUP,), place)}, noted=False)

    def _notice(self, name: str, place: str) -> None:
        if any(kind in name for kind in LAGGING):
            self.lagging = name, place

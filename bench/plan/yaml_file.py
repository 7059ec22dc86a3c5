"""Find a YAML file, the user's or a shipped one, and load it within limits, with scalars as text.

YAML's own typing reads `2048-12-12` as a date, `1e-3` as text and `off` as false, so callers get
nodes and hand their text to the same parsers that flags use.
"""

import os
from pathlib import Path

import yaml

from bench.errors import BadInput
from bench.plan import limits

NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"
SCENARIOS = (Path(__file__).parents[1] / "configs").resolve()  # in a checkout, that is a link
DEVICES = SCENARIOS / "devices"


def load_map(path: Path) -> dict[str, yaml.Node]:
    try:
        with path.open("rb") as file:
            data = file.read(limits.YAML_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limits.YAML_BYTES:
        raise BadInput(f"{path} passes the limit of {limits.YAML_BYTES >> 20} MiB for a YAML file")
    try:
        _check_size(data, path)
        root = yaml.compose(data, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = " ".join(filter(None, [error.context, error.problem]))
        if "'\\t'" in problem:
            problem = "YAML allows no tab here; use spaces"
        raise BadInput(f"{path}{line}: {problem}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        reason = str(error).splitlines()[0]
        raise BadInput(f"{path} is not YAML in UTF-8 or UTF-16: {reason}") from None
    if root is None or root.tag == NULL:
        raise BadInput(f"{path} is empty")
    return entries(root, path)


def where(node: yaml.Node, path: Path) -> str:
    return f"{path}, line {node.start_mark.line + 1}: "


def entries(node: yaml.Node, path: Path) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        raise BadInput(f"{where(node, path)}expected lines of `key: value`")
    found: dict[str, yaml.Node] = {}
    merged: dict[str, yaml.Node] = {}
    for key, value in node.value:
        if key.tag == _MERGE:  # of several maps the first wins, and the map's own keys beat all
            for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                merged = entries(other, path) | merged
            continue
        name = text(key, path)
        if name in found:
            raise BadInput(f"{where(key, path)}the key {name} is repeated")
        found[name] = value
    return merged | found


def text(node: yaml.Node, path: Path) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise BadInput(f"{where(node, path)}expected a single value, not a list or a map")
    return str(node.value)


def _check_size(data: bytes, path: Path) -> None:
    """Measure the document as it would be with its aliases expanded, without expanding them."""
    nodes = 0
    anchors: dict[str | None, tuple[int, int]] = {}  # its nodes and its height
    open_nodes: list[tuple[str | None, int]] = []  # its anchor and the count at its start
    heights = [0]
    for event in yaml.parse(data, yaml.SafeLoader):
        size, height = 0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, nodes))
            heights.append(0)
            size = 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, start), height = open_nodes.pop(), heights.pop() + 1
            anchors[anchor] = (nodes - start, height)
        elif isinstance(event, yaml.ScalarEvent):
            # Long text counts for more, since aliases multiply it too.
            size = 1 + len(event.value) // 100
            anchors[event.anchor] = (size, 0)
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_nodes):
                raise BadInput(f"{path}: the alias *{event.anchor} expands without end")
            size, height = anchors.get(event.anchor, (1, 0))
        nodes += size
        heights[-1] = max(heights[-1], height)
        if len(open_nodes) + height > limits.YAML_DEPTH:
            raise BadInput(f"{path} nests past the limit of {limits.YAML_DEPTH} levels")
        if nodes > limits.YAML_NODES:
            raise BadInput(f"{path} expands past the limit of {limits.YAML_NODES:,} values")


def shipped_names(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))


def locate(name: str, folder: Path) -> Path:
    """The user's file of that name, or else the shipped one."""
    if os.path.exists(name) and not os.path.isdir(name):
        return Path(name)
    if name in (names := shipped_names(folder)):
        return folder / f"{name}.yaml"
    raise BadInput(f"there is no file {name}; the shipped names are {', '.join(names)}")

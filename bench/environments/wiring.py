"""Decide where each of a model's inputs comes from in an environment, and which output acts."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from bench.environments.adapter import Actions, EnvAdapter, Form
from bench.environments.observations import Observations, Sources
from bench.errors import BadInput
from bench.wire.layout import STATE, Layout, Signature
from bench.wire.nesting import KeyPath, Tree, dotted, flatten_state, named

_ACTION = ("action", "actions")
_MASKS = ("action_masks", "action_mask")
_EPISODE_START = ("episode_start", "episode_starts")
# The words by which people tell a recurrent state's input from its output.
_BEFORE = {"in", "ins", "input", "inputs", "prev", "previous", "last", "old", "init", "initial"}
_AFTER = {"out", "outs", "output", "outputs", "next", "new", "final", "updated"}


def connect(
    signature: Signature,
    argument_names: Sequence[str],
    observations: Observations,
    actions: Actions,
) -> tuple[Signature, EnvAdapter, list[str]]:
    """Returns the signature with its fields' parts, the clients' adapter, and notes for the user.

    `argument_names` name the items of a tuple state.
    """
    state, reply = signature.state, signature.reply
    sources = observations.sources(state)
    inputs = {
        index: _input_name(state, field.path, argument_names)
        for index, field in enumerate(state.fields)
        if index not in sources.readers
    }
    outputs = {index: reply.tree.by_name(field.path) for index, field in enumerate(reply.fields)}
    carried = _recurrent_pairs(signature, inputs, outputs)
    masks, episode_start = _field_named(_MASKS, inputs), _field_named(_EPISODE_START, inputs)
    action = _field_named(_ACTION, outputs)
    if action is None:
        action = next((index for index in outputs if index not in carried.values()), 0)
    signature = replace(
        signature,
        action=action,
        carried=tuple(carried.items()),
        masks=masks if observations.has_masks else None,
        episode_start=episode_start,
    )
    fed = {*carried, signature.masks, episode_start}
    notes = _notes(sources, [name for index, name in inputs.items() if index not in fed])
    output = reply.fields[action]
    is_action = actions.fits(np.dtype(output.dtype), output.shape)
    if not is_action:
        notes.append(
            f"No action of {actions.description} can be made from "
            f"{named('the output', output.path)}, {output.dtype}{list(output.shape)}, so replies "
            "are as the model returns them."
        )
    elif reply.tree.kind == "dict" and _field_named(_ACTION, outputs) is None:
        others = [reply.fields[i] for i in outputs if i != action and i not in carried.values()]
        if candidates := [f.path for f in others if actions.fits(np.dtype(f.dtype), f.shape)]:
            notes.append(
                f"The action is taken from the output {_listed([output.path])}, but could also be "
                f"{_listed(candidates)}. Name the right one `action`."
            )
    needs_more = bool(carried) or signature.masks is not None or episode_start is not None
    forms = _forms(signature, sources, observations, needs_more)
    adapter = EnvAdapter(signature, forms, sources.readers, actions if is_action else None)
    return signature, adapter, notes


def _input_name(state: Layout, path: KeyPath, argument_names: Sequence[str]) -> KeyPath:
    name = state.tree.by_name(path)
    if state.tree.kind == "tuple" and not state.tree.tuple_class and path[0] < len(argument_names):
        return (argument_names[path[0]], *name[1:])
    return name


def _field_named(choices: Sequence[str], names: dict[int, KeyPath]) -> int | None:
    """The outermost field that has one of those names."""
    found = [index for index, name in names.items() if name and name[-1] in choices]
    return min(found, key=lambda i: (len(names[i]), choices.index(names[i][-1])), default=None)


def _recurrent_pairs(
    signature: Signature, inputs: dict[int, KeyPath], outputs: dict[int, KeyPath]
) -> dict[int, int]:
    """For each input that is fed back, its output: one of the same name, or else of a like one."""
    state, reply = signature.state.fields, signature.reply.fields
    pairs = {}
    for fed, name in inputs.items():
        for output in (i for i, other in outputs.items() if other == name and type(name[0]) is str):
            if state[fed].shape != reply[output].shape:
                raise BadInput(
                    f"{named('the output', reply[output].path)} is fed back to its input, but has "
                    f"shape {reply[output].shape} for each state, and the input "
                    f"{state[fed].shape}; rename one"
                )
            pairs[fed] = output
    for stem_of in (_stem, _stem_without_step):
        for fed in inputs.keys() - pairs.keys():
            stem = stem_of(inputs[fed], _BEFORE)
            alike = [
                index
                for index in outputs.keys() - pairs.values()
                if stem_of(outputs[index], _AFTER) == stem
                and reply[index].shape == state[fed].shape
                and np.can_cast(reply[index].dtype, state[fed].dtype, "same_kind")
            ]
            # The last action may be scaled or one-hot, and an output of its shape may be scores.
            if len(alike) == 1 and stem and stem[0].isalpha() and stem[0] not in _ACTION:
                pairs[fed] = alike[0]
    return dict(sorted(pairs.items()))


def _stem(name: KeyPath, markers: set[str]) -> tuple[str, ...]:
    """`h_in`, `prevH` and `next_h` all give `h`."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", dotted(name))
    return tuple(word for word in map(str.lower, words) if word not in markers)


def _stem_without_step(name: KeyPath, markers: set[str]) -> tuple[str, ...]:
    """Matches torch's `h0` with `hn` or `h1`, and ONNX's `h.1` with the input `h`."""
    step = r"(_?0|\.1)$" if markers is _BEFORE else r"((?<=[hc])|_)n$|_?1$"
    return _stem((re.sub(step, "", dotted(name)),), markers)


def _notes(sources: Sources, constant: list[KeyPath]) -> list[str]:
    notes = []
    if sources.left_out:
        notes.append(f"The model does not get the observation's {_listed(sources.left_out)}.")
    if constant:
        notes.append(
            f"The model's input {_listed(constant)} stays at the example's value: the environment "
            "does not give it, and no output is named like it, as `h_out` is like `h_in`."
        )
    return notes


def _listed(paths: Iterable[KeyPath]) -> str:
    return ", ".join(f"`{dotted(path)}`" for path in paths)


def _forms(
    signature: Signature, sources: Sources, observations: Observations, needs_more: bool
) -> tuple[Form, ...]:
    """A bare observation, unless the model `needs_more` from a client; and a whole state."""
    state, at = signature.state, sources.prefix
    values = state.tree.flatten(signature.example_state(), STATE)
    constants = {i: value for i, value in enumerate(values) if i not in sources.readers}
    observed, tree = flatten_state(observations.example)
    forms = [] if needs_more else [Form(tree, (), constants, tuple(observed.values()))]
    if constants or at:
        tree = _merged(state.tree, Tree(state.tree.kind, at, (tree,)) if at else tree)
        by_path = dict(zip(state.tree.paths(), values)) | {at + p: v for p, v in observed.items()}
        forms.append(Form(tree, at, {}, tuple(by_path[path] for path in tree.paths())))
    return tuple(forms)


def _merged(state: Tree, observation: Tree) -> Tree:
    """The state's nesting, with the observation's in place of the inputs that it fills."""
    if state.kind != observation.kind:
        return observation
    children = dict(zip(state.keys, state.children))
    for key, child in zip(observation.keys, observation.children):
        children[key] = _merged(children[key], child) if key in children else child
    return replace(state, keys=tuple(children), children=tuple(children.values()))

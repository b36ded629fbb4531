"""Expands a config's blocks and resolves its names, into a flat list of layers in topological order.

A `[block]` is a template of layers, and a `[use]` places copies of it. A *tap* is an inner layer of a `[pretrained]`
whose output a later layer takes, as in `from=body.stage2`.
"""

from __future__ import annotations

import dataclasses
from collections import ChainMap
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from netapix import limits
from netapix.config.parsing import Config, Entry
from netapix.config.pretrained import Pretrained
from netapix.config.section_keys import UseKeys
from netapix.errors import suggestion
from netapix.formats.npx import Problems
from netapix.nn.layer import Layer
from netapix.nn.layers.shaping import Identity

_MAX_NODES = 3 * limits.LAYERS  # each [use] also adds two nodes that are not layers
_MAX_NAMED_IN_CYCLE = 6  # layers that the message about a cycle names


class DeclaredSize(NamedTuple):
    """What a section's `input=` says about the size of the node that feeds it."""

    size: int
    line: int
    section_title: str


@dataclass(eq=False, repr=False)
class ConfigNode:
    """One layer of an expanded config, before any shape is known.

    A node without a layer is the network's input or a part of it, or else an alias of its only source, as the start
    and the end of a `[use]` are.
    """

    entry: Entry | None = None
    layer: Layer | None = None
    name: str | None = None
    sources: list[ConfigNode] = field(default_factory=list)
    weight_owner: ConfigNode | None = None  # the node whose weights this one shares
    is_tied: bool = False  # it shares only the main weight, and not the bias
    taps: dict[str, ConfigNode] = field(default_factory=dict)  # for a [pretrained]: its taps, by name
    copies: list[list[ConfigNode]] = field(default_factory=list)  # for the end of a [use]: each copy's layers
    declared_sizes: list[DeclaredSize] = field(default_factory=list)

    def resolve_alias(self) -> ConfigNode:
        """The layer or input that this node stands for."""
        node = self
        while node.layer is None and node.sources:
            node = node.sources[0]
        return node

    def title(self) -> str:
        return f"[{self.entry.section.name}] on line {self.entry.section.line}" if self.entry else "the input"


class InputReference(NamedTuple):
    """A part of the input that the config refers to, as in `from=input.calendar`."""

    node: ConfigNode
    line: int  # where it is first mentioned


class _Scope(NamedTuple):
    """The context in which a list of entries is expanded: the top level, or one copy of a block."""

    names: ChainMap[str, ConfigNode]
    block_stack: tuple[str, ...] = ()  # the blocks that are being expanded, outermost first
    prefix: str = ""  # starts the full name of each layer
    is_frozen: bool = False


class _PendingNode(NamedTuple):
    """A node whose `from=` and `share=` are resolved once all names are known."""

    node: ConfigNode
    entry: Entry
    previous: ConfigNode  # its default source
    names: ChainMap[str, ConfigNode]


class Expansion:
    """A config as a graph of nodes: its `input`, its `layers` in topological order, and its `output`."""

    def __init__(self, config: Config, problems: Problems) -> None:
        self._config = config
        self._problems = problems
        self._nodes: list[ConfigNode] = []
        self._pending: list[_PendingNode] = []
        self.input = ConfigNode()
        self.input_parts: dict[str, InputReference] = {}

        scope = _Scope(ChainMap({"input": self.input}))
        output = self._expand(config.entries, self.input, scope)
        for pending in self._pending:
            self._connect(pending)
        if config.loss.from_:
            output = self._lookup(config.loss.from_, scope.names, config.loss_section.values["from"].line, "from")
        problems.raise_if_errors()

        self.layers = [node for node in self._topological_order() if node.layer]
        self.output = output.resolve_alias()
        self._record_declared_sizes()
        for node in self.layers:
            node.sources = [source.resolve_alias() for source in node.sources]
        self._check_all_used()

    def final_activation(self) -> str:
        """The activation that the built graph will end in, looking past layers that only pass their input on."""
        node = self.output
        while node.layer and node.layer.is_passthrough and node.layer.activation == "linear":
            node = node.sources[0]
        return node.layer.activation if node.layer else "linear"

    def _fail(self, line: int, message: str) -> NoReturn:
        """Record an error, and raise it together with all the earlier ones."""
        self._problems.add(line, message)
        self._problems.raise_if_errors()
        raise AssertionError

    # Expanding blocks

    def _expand(self, entries: list[Entry], previous: ConfigNode, scope: _Scope) -> ConfigNode:
        """Add a node for each entry, in a chain that starts after `previous`. Returns the last node."""
        for entry in entries:
            name = entry.common.name
            node = self._add_node(entry)
            self._pending.append(_PendingNode(node, entry, previous, scope.names))
            if isinstance(entry.content, UseKeys):
                node = self._expand_use(entry, entry.content, node, scope)
            else:
                node.layer = dataclasses.replace(entry.content, frozen=True) if scope.is_frozen else entry.content
                node.name = scope.prefix + name if name else name
            if name:
                self._define_name(name, node, entry.line("name"), scope)
            previous = node
        return previous

    def _add_node(self, entry: Entry) -> ConfigNode:
        if len(self._nodes) >= _MAX_NODES:
            self._fail(
                entry.section.line, f"with its blocks expanded, a network may have at most {limits.LAYERS:,} layers"
            )
        node = ConfigNode(entry)
        self._nodes.append(node)
        return node

    def _define_name(self, name: str, node: ConfigNode, line: int, scope: _Scope) -> None:
        local_names = scope.names.maps[0]
        if name in local_names:
            self._problems.add(line, f"the name '{name}' is taken by {local_names[name].title()}")
        elif "," in name:
            self._problems.add(line, f"the name '{name}' must not hold a comma")
        else:
            local_names[name] = node

    def _expand_use(self, entry: Entry, use: UseKeys, start: ConfigNode, scope: _Scope) -> ConfigNode:
        """Add the copies of a block that a `[use]` asks for. Returns an alias of the last copy's output."""
        self._check_block(use.block, entry.line("block"), scope)
        copies = []
        output = start
        for number in range(1, use.repeat + 1):
            prefix = f"{scope.prefix}{entry.common.name or use.block}."
            if use.repeat > 1:
                prefix += f"{number}."
            inner_scope = _Scope(
                names=scope.names.new_child({"input": output}),
                block_stack=(*scope.block_stack, use.block),
                prefix=prefix,
                is_frozen=scope.is_frozen or use.frozen,
            )
            first_index = len(self._nodes)
            output = self._expand(self._config.blocks[use.block], output, inner_scope)
            copies.append([node for node in self._nodes[first_index:] if node.layer])

        end = self._add_node(entry)
        end.sources = [output]
        end.copies = copies
        share = entry.common.share
        if share:
            shares_with_itself = share == entry.common.name
            owner = end if shares_with_itself else self._lookup(share, scope.names, entry.line("share"), "share")
            self._share_copies(end, owner)
        return end

    def _check_block(self, name: str, line: int, scope: _Scope) -> None:
        blocks = self._config.blocks
        if name not in blocks:
            self._fail(line, f"there is no block '{name}'; {suggestion(name, blocks)}")
        if name in scope.block_stack:
            self._fail(line, f"block '{name}' uses itself, in a cycle: {' > '.join((*scope.block_stack, name))}")
        if not blocks[name]:
            self._fail(line, f"block '{name}' has no layers")
        if len(scope.block_stack) >= limits.NESTING:
            self._fail(line, f"block '{name}' is nested more than {limits.NESTING} deep")

    def _share_copies(self, use: ConfigNode, owner: ConfigNode) -> None:
        """Make the copies of `use` share the weights of `owner`'s copies, or of its own first if it is the owner."""
        assert use.entry and isinstance(use.entry.content, UseKeys)
        line = use.entry.line("share")
        block = use.entry.content.block
        owner_keys = owner.entry.content if owner.entry else None
        if not isinstance(owner_keys, UseKeys) or owner_keys.block != block:
            self._fail(line, f"share={use.entry.common.share} must name an earlier [use] of block '{block}'")
        if len(owner.copies) not in (1, len(use.copies)):
            self._fail(line, f"{len(use.copies)} copies cannot share the weights of {len(owner.copies)}")

        for index, copy in enumerate(use.copies):
            owner_index = 0 if owner is use else index % len(owner.copies)
            for node, owner_node in zip(copy, owner.copies[owner_index], strict=True):
                if node is not owner_node:
                    node.weight_owner = owner_node

    # Resolving names

    def _connect(self, pending: _PendingNode) -> None:
        """Resolve a node's sources, and the owner of any weights that it shares.

        If `from=` names fewer sources than the layer needs, the previous node becomes the first.
        """
        node, entry, previous, names = pending
        keys = entry.common
        source_names = keys.from_.split(",") if keys.from_ else []
        node.sources = [self._lookup(name.strip(), names, entry.line("from"), "from") for name in source_names]
        min_sources = node.layer.arity[0] if node.layer else 1  # a node without a layer is the start of a [use]
        if len(node.sources) < min_sources:
            node.sources.insert(0, previous)
        if len(node.sources) > 1 and not node.layer:
            self._problems.add(entry.line("from"), f"[use] takes one input, not {len(node.sources)}")

        if not node.layer or node.weight_owner:  # `_expand_use` has handled the sharing of whole blocks
            return
        if keys.share:
            node.weight_owner = self._lookup(keys.share, names, entry.line("share"), "share")
        elif keys.tie:
            node.weight_owner = self._lookup(keys.tie, names, entry.line("tie"), "tie")
            node.is_tied = True

    def _lookup(self, name: str, names: ChainMap[str, ConfigNode], line: int, key: str) -> ConfigNode:
        """The node that a name refers to. A dotted one may name a part of the input, or a `[pretrained]`'s layer."""
        if name in names:
            return names[name]
        outer_name, _, inner_name = name.partition(".")
        outer = names.get(outer_name)
        if outer is self.input:
            return self.input_parts.setdefault(inner_name, InputReference(ConfigNode(), line)).node
        if outer is None or not isinstance(outer.layer, Pretrained):
            self._fail(line, f"{key}={name}: no layer has this name; {suggestion(name, names)}")
        if inner_name not in outer.taps:
            outer.taps[inner_name] = ConfigNode(outer.entry, Identity(), sources=[outer])
            self._nodes.append(outer.taps[inner_name])
        return outer.taps[inner_name]

    def _topological_order(self) -> list[ConfigNode]:
        """The nodes in the config's order, except that each comes after all of its sources."""
        ordered = {self.input: None}  # an ordered set
        for start in self._nodes:
            # A depth-first search, whose stack maps each node to its sources that are still to be visited.
            stack = {start: iter(start.sources)}
            while stack:
                node = next(reversed(stack))
                source = next((source for source in stack[node] if source not in ordered), None)
                if source is None:
                    ordered[node] = None
                    stack.popitem()
                elif source in stack:
                    path = list(stack)
                    self._report_cycle(path[path.index(source) :])
                else:
                    stack[source] = iter(source.sources)
        return list(ordered)

    def _report_cycle(self, cycle: list[ConfigNode]) -> NoReturn:
        first = cycle[0]
        assert first.entry
        titles = [node.title() for node in [*cycle[:_MAX_NAMED_IN_CYCLE], first]]
        self._fail(first.entry.line("from"), f"this makes a cycle: {' needs '.join(titles)}")

    def _record_declared_sizes(self) -> None:
        """Attach each `input=` to the node whose size it declares."""
        taps: set[ConfigNode] = set()
        for node in self._nodes:
            taps.update(node.taps.values())
        for node in self._nodes:
            entry = node.entry
            # The end of a [use] and a tap repeat the entry of another node.
            is_end_of_use = bool(node.copies)
            repeats_entry = is_end_of_use or node in taps
            if entry and entry.common.input and not repeats_entry:
                declared = DeclaredSize(entry.common.input, entry.line("input"), f"[{entry.section.name}]")
                node.sources[0].resolve_alias().declared_sizes.append(declared)

        loss_size = self._config.loss.input
        if loss_size:
            line = self._config.loss_section.values["input"].line
            self.output.declared_sizes.append(DeclaredSize(loss_size, line, "[loss]"))

    def _check_all_used(self) -> None:
        """Raise if no layer takes a layer's output. A layer that adds a penalty to the loss is exempt."""
        used = {self.output}
        for node in self.layers:
            used.update(node.sources)
        for node in self.layers:
            if node not in used and node.entry and node.layer and not node.layer.penalises:
                self._problems.add(
                    node.entry.section.line,
                    f"this [{node.layer.section}] feeds nothing; name it in a later from=, or remove it",
                )
        self._problems.raise_if_errors()

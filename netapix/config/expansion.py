"""Expands blocks and resolves names: from a config's entries to a flat list of layers in computable order."""

from __future__ import annotations

import dataclasses
from collections import ChainMap
from dataclasses import dataclass, field
from typing import NoReturn

from netapix import limits
from netapix.config.parsing import Config, Entry
from netapix.config.pretrained import Pretrained
from netapix.config.settings import UseKeys
from netapix.errors import suggestion
from netapix.formats.npx import Problems
from netapix.nn.layer import Layer
from netapix.nn.layers.shaping import Identity


@dataclass(eq=False, repr=False)
class Item:
    """One layer. An item without a layer is the network's input, or stands for its only source."""

    entry: Entry | None = None
    layer: Layer | None = None
    name: str | None = None
    sources: list[Item] = field(default_factory=list)
    lender: Item | None = None  # of its weights
    tied: bool = False  # it takes only the main one
    inner: dict[str, Item] = field(default_factory=dict)  # for a [pretrained]: the layers within it that others take
    copies: list[list[Item]] = field(default_factory=list)  # for the end of a [use]: each copy's layers
    stated: list[tuple[int, int, str]] = field(default_factory=list)  # what others say its size is: size, line, who

    def real(self) -> Item:
        while self.layer is None and self.sources:
            self = self.sources[0]
        return self

    def title(self) -> str:
        return f"[{self.entry.section.name}] on line {self.entry.section.line}" if self.entry else "the input"


class Expansion:
    def __init__(self, config: Config, problems: Problems) -> None:
        self._config = config
        self._problems = problems
        self._items: list[Item] = []
        self._unresolved: list[tuple[Item, Entry, Item, ChainMap[str, Item]]] = []
        self.input = Item()
        self.parts: dict[str, tuple[Item, int]] = {}  # of the input, as in `input.calendar`, each with its line
        names = ChainMap({"input": self.input})
        last = self._expand(config.entries, self.input, names, (), "", False)
        for unresolved in self._unresolved:
            self._connect(*unresolved)
        loss = config.loss_section.values
        if config.loss.from_:
            last = self._find(config.loss.from_, names, loss["from"].line, "from")
        problems.check()

        self.layers = [item for item in self._in_order() if item.layer]
        self.output, taps = last.real(), {tap for item in self._items for tap in item.inner.values()}
        for item in self._items:
            if item.entry and item.entry.common.input and not item.copies and item not in taps:
                item.sources[0].real().stated.append(
                    (item.entry.common.input, item.entry.line("input"), f"[{item.entry.section.name}]")
                )
        if config.loss.input:
            self.output.stated.append((config.loss.input, loss["input"].line, "[loss]"))
        for item in self.layers:
            item.sources = [source.real() for source in item.sources]
        used = {self.output, *(source for item in self.layers for source in item.sources)}
        for item in self.layers:
            if item not in used and item.entry and item.layer and not item.layer.penalises:
                problems.add(
                    item.entry.section.line,
                    f"this [{item.layer.section}] feeds nothing; name it in a later from=, or remove it",
                )
        problems.check()

    def final_activation(self) -> str:
        """That of the graph to come, which is known before any size is."""
        item = self.output
        while item.layer and item.layer.passes_on and item.layer.activation == "linear":
            item = item.sources[0]
        return item.layer.activation if item.layer else "linear"

    def _fail(self, line: int, message: str) -> NoReturn:
        self._problems.add(line, message)
        self._problems.check()
        raise AssertionError

    def _expand(
        self,
        entries: list[Entry],
        above: Item,
        names: ChainMap[str, Item],
        within: tuple[str, ...],
        prefix: str,
        frozen: bool,
    ) -> Item:
        for entry in entries:
            name = entry.common.name
            item = self._new(entry)
            self._unresolved.append((item, entry, above, names))
            if isinstance(entry.content, UseKeys):
                item = self._use(entry, entry.content, item, names, within, prefix, frozen)
            else:
                item.layer = dataclasses.replace(entry.content, frozen=True) if frozen else entry.content
                item.name = name and prefix + name
            if name and (name in names.maps[0] or "," in name):
                taken = names.maps[0].get(name)
                self._problems.add(
                    entry.line("name"),
                    f"the name '{name}' " + (f"is taken by {taken.title()}" if taken else "must not hold a comma"),
                )
            elif name:
                names[name] = item
            above = item
        return above

    def _new(self, entry: Entry) -> Item:
        if len(self._items) >= 3 * limits.LAYERS:
            self._fail(
                entry.section.line, f"with its blocks expanded, a network may have at most {limits.LAYERS:,} layers"
            )
        self._items.append(Item(entry))
        return self._items[-1]

    def _use(
        self,
        entry: Entry,
        use: UseKeys,
        start: Item,
        names: ChainMap[str, Item],
        within: tuple[str, ...],
        prefix: str,
        frozen: bool,
    ) -> Item:
        blocks = self._config.blocks
        line = entry.line("block")
        if use.block not in blocks:
            self._fail(line, f"there is no block '{use.block}'; {suggestion(use.block, blocks)}")
        if use.block in within:
            self._fail(line, f"block '{use.block}' uses itself, in a cycle: {' > '.join((*within, use.block))}")
        if len(within) >= limits.NESTING or not blocks[use.block]:
            self._fail(
                line,
                f"block '{use.block}' "
                + (f"is nested more than {limits.NESTING} deep" if blocks[use.block] else "has no layers"),
            )
        copies = []
        last = start
        for copy in range(use.repeat):
            first = len(self._items)
            label = f"{prefix}{entry.common.name or use.block}."
            if use.repeat > 1:
                label += f"{copy + 1}."
            last = self._expand(
                blocks[use.block],
                last,
                names.new_child({"input": last}),
                (*within, use.block),
                label,
                frozen or use.frozen,
            )
            copies.append([item for item in self._items[first:] if item.layer])
        end = self._new(entry)
        end.sources = [last]
        end.copies = copies
        if share := entry.common.share:
            self._share_copies(
                end, end if share == entry.common.name else self._find(share, names, entry.line("share"), "share")
            )
        return end

    def _share_copies(self, use: Item, lender: Item) -> None:
        assert use.entry and isinstance(use.entry.content, UseKeys)
        line = use.entry.line("share")
        content = lender.entry and lender.entry.content
        if not isinstance(content, UseKeys) or content.block != use.entry.content.block:
            self._fail(
                line, f"share={use.entry.common.share} must name an earlier [use] of block '{use.entry.content.block}'"
            )
        if len(lender.copies) not in (1, len(use.copies)):
            self._fail(line, f"{len(use.copies)} copies cannot share the weights of {len(lender.copies)}")
        for index, copy in enumerate(use.copies):
            for item, original in zip(
                copy, lender.copies[0 if lender is use else index % len(lender.copies)], strict=True
            ):
                if item is not original:
                    item.lender = original

    def _connect(self, item: Item, entry: Entry, above: Item, names: ChainMap[str, Item]) -> None:
        written = entry.common.from_.split(",") if entry.common.from_ else []
        item.sources = [self._find(name.strip(), names, entry.line("from"), "from") for name in written]
        if len(item.sources) < (item.layer.arity[0] if item.layer else 1):
            item.sources.insert(0, above)
        if len(item.sources) > 1 and not item.layer:
            self._problems.add(entry.line("from"), f"[use] takes one input, not {len(item.sources)}")
        if item.layer and (lender := entry.common.share or entry.common.tie) and not item.lender:
            key, item.tied = ("share", False) if entry.common.share else ("tie", True)
            item.lender = self._find(lender, names, entry.line(key), key)

    def _find(self, name: str, names: ChainMap[str, Item], line: int, key: str) -> Item:
        outer, _, inner = name.partition(".")
        if name not in names and names.get(outer) is self.input:
            return self.parts.setdefault(inner, (Item(), line))[0]
        if name not in names and outer in names and isinstance((body := names[outer]).layer, Pretrained):
            if inner not in body.inner:
                body.inner[inner] = Item(body.entry, Identity(), sources=[body])
                self._items.append(body.inner[inner])
            return body.inner[inner]
        if name not in names:
            self._fail(line, f"{key}={name}: no layer has this name; {suggestion(name, names)}")
        return names[name]

    def _in_order(self) -> list[Item]:
        """As written, except that a layer whose input is written later waits for it."""
        done = {self.input: None}
        for start in self._items:
            path = {start: iter(start.sources)}
            while path:
                item = next(reversed(path))
                source = next((source for source in path[item] if source not in done), None)
                if source is None:
                    done[item] = None
                    path.popitem()
                elif source in path:
                    circle = list(path)[list(path).index(source) :]
                    assert source.entry
                    self._fail(
                        source.entry.line("from"),
                        f"this makes a cycle: {' needs '.join(step.title() for step in [*circle[:6], source])}",
                    )
                else:
                    path[source] = iter(source.sources)
        return list(done)

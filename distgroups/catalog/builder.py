"""Walk a model once and write an entry for each parameter."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from distgroups.backends import LiveModel, ModuleNode, TensorRef
from distgroups.backends.libraries import transformers_internals
from distgroups.base.errors import CatalogError
from distgroups.catalog import roles
from distgroups.catalog.context import Landmarks, ModuleContext, Position, block_context, child_context
from distgroups.catalog.entry import Buffer, Entry, Registration
from distgroups.catalog.layers import number_blocks
from distgroups.catalog.tags import tags_of
from distgroups.sharding.pieces import Shape

_ROOT_CONTEXT = ModuleContext()
_INSIDE_A_BLOCK = Landmarks()


class _Description(NamedTuple):
    """The fields of an entry that are the same in every block."""

    role: str
    component: str | None
    kind: str
    fan_in: int | None
    fan_out: int | None
    reason: str


class _Hooks(NamedTuple):
    """What a module class can say about itself."""

    names_embeddings: bool
    declares_rules: bool


def list_buffers(live: LiveModel) -> tuple[Buffer, ...]:
    refs_by_tensor: dict[Hashable, list[TensorRef]] = defaultdict(list)
    for ref in live.buffers.values():
        refs_by_tensor[id(ref.tensor), ref.persistent].append(ref)
    buffers = []
    for refs in refs_by_tensor.values():
        first = refs[0]
        aliases = tuple(ref.name for ref in refs)
        buffers.append(Buffer(aliases, tuple(first.tensor.shape), first.tensor.dtype, first.persistent))
    return tuple(buffers)


class EntryBuilder:
    """Call `build` once. It also fills `declaring_modules`, the modules that have rules of their own."""

    def __init__(self, live: LiveModel) -> None:
        self.blocks = number_blocks(live.root)
        self.declaring_modules: list[ModuleNode] = []
        self._live = live
        modules = [ref.module for ref in live.parameters.values()]
        self._first_module = modules[0] if modules else None
        self._last_module = modules[-1] if modules else None
        self._vocab_size = _vocab_size(modules)
        self._block_holders = _ancestor_names(self.blocks)
        self._blocks_passed = 0
        self._embeddings_sides: dict[int, str] = {}  # by the module's id
        self._entries: dict[int, Entry] = {}  # by the tensor's id
        # Blocks repeat, so nearly every context and description has been worked out before.
        self._contexts: dict[Hashable, ModuleContext] = {}
        self._descriptions: dict[Hashable, _Description] = {}

    def build(self) -> list[Entry]:
        self._visit(self._live.root, _ROOT_CONTEXT, layer=None, beside_experts=False)
        return list(self._entries.values())

    def _visit(self, node: ModuleNode, parent: ModuleContext, layer: int | None, beside_experts: bool) -> None:
        hooks = _hooks_of(node.cls)
        if hooks.names_embeddings:
            self._find_embeddings(node)
        if hooks.declares_rules:
            self.declaring_modules.append(node)
        if node in self.blocks:
            layer = self.blocks[node]
            self._blocks_passed += 1
        context = self._context(node, parent, layer, beside_experts)
        if node.parameters:
            self._record(node, node.parameters, context, layer)
        if not node.children:
            return
        has_experts = any("xperts" in child.attribute for child in node.children)
        for child in node.children:
            if child.attribute == "parametrizations":
                for computed in child.children:
                    originals = [ref for inner in computed.walk() for ref in inner.parameters]
                    self._record(node, originals, context, layer, computed.attribute)
            else:
                self._visit(child, context, layer, has_experts)

    def _find_embeddings(self, node: ModuleNode) -> None:
        for side in ("output", "input"):
            module = transformers_internals.embeddings(node.module, side)
            if isinstance(module, nn.Module):
                unwrapped = LiveModel(module).root.module
                self._embeddings_sides[id(unwrapped)] = side

    def _context(
        self, node: ModuleNode, parent: ModuleContext, layer: int | None, beside_experts: bool
    ) -> ModuleContext:
        is_block = node in self.blocks
        attribute = "" if node.attribute.isdecimal() else node.attribute
        landmarks = self._landmarks(node) if layer is None else _INSIDE_A_BLOCK
        key = (id(parent), attribute, node.cls, is_block, beside_experts, landmarks)
        context = self._contexts.get(key)
        if context is None:
            if is_block:
                context = block_context(parent, node.cls)
            else:
                context = child_context(parent, attribute, node.cls, beside_experts, landmarks)
            self._contexts[key] = context
        return context

    def _landmarks(self, node: ModuleNode) -> Landmarks:
        out_features = getattr(node.module, "out_features", None)
        is_vocab_wide = self._vocab_size is not None and out_features == self._vocab_size
        return Landmarks(
            position=self._position(node),
            holds_blocks=node.name in self._block_holders,
            embeddings_side=self._embeddings_sides.get(id(node.module)),
            is_last=node.module is self._last_module or is_vocab_wide,
        )

    def _position(self, node: ModuleNode) -> Position:
        if self._blocks_passed == 0:
            return "first" if node.module is self._first_module else "before"
        return "after" if self._blocks_passed == len(self.blocks) else "between"

    def _record(
        self, node: ModuleNode, refs: list[TensorRef], context: ModuleContext, layer: int | None, computed: str = ""
    ) -> None:
        """`computed` is the attribute that a parametrization computes from `refs`, and whose role they take."""
        first_shape = None
        for ref in refs:
            shape = self._shape(node, ref)
            first_shape = first_shape or shape
            attribute = computed or ref.attribute
            key = (id(context), attribute, shape, first_shape)
            description = self._descriptions.get(key)
            if description is None:
                description = self._describe(node, context, attribute, shape)
                self._descriptions[key] = description
            registration = Registration(ref.name, description.role, description.component, layer, context.class_names)
            tensor = ref.tensor
            tied_entry = self._entries.get(id(tensor))
            if tied_entry is not None:
                self._entries[id(tensor)] = replace(tied_entry, registrations=(*tied_entry.registrations, registration))
                continue
            self._entries[id(tensor)] = Entry(
                (registration,),
                shape,
                tensor.dtype,
                tensor.requires_grad,
                description.kind,
                description.fan_in,
                description.fan_out,
                tags_of(tensor, ref.name),
                description.reason,
            )

    def _shape(self, node: ModuleNode, ref: TensorRef) -> Shape:
        try:
            return self._live.shape(ref.tensor)
        except RuntimeError:
            if isinstance(ref.tensor, nn.UninitializedParameter):
                raise CatalogError(f"{node.name} is lazy and has no shapes yet. Run one forward pass first.") from None
            raise

    def _describe(self, node: ModuleNode, context: ModuleContext, attribute: str, shape: Shape) -> _Description:
        out_features = getattr(node.module, "out_features", 0)
        in_features = getattr(node.module, "in_features", 0)
        declared_shape = (out_features, in_features) if out_features and in_features else ()
        weight_shapes = (self._shape(node, ref) for ref in node.parameters if ref.attribute == "weight")
        weight_shape = next(weight_shapes, declared_shape)
        name = attribute
        if name.startswith("weight_"):  # pruning, spectral_norm and weight_norm rename the weight
            name = name.removesuffix("_orig").removesuffix("_v")

        found = roles.classify(roles.ParameterInfo(context, node.module, node.cls, name, shape, weight_shape))
        fits_layer = shape in (declared_shape, (in_features, out_features))
        if found.fans and declared_shape and len(shape) == 2 and not fits_layer:
            # A gain beside the matrix, or a packed quantized one: the shape does not tell the fans.
            as_declared = roles.ParameterInfo(context, node.module, node.cls, name, declared_shape, declared_shape)
            found = roles.classify(as_declared)._replace(fans=None)
        component = roles.component(context, attribute, found.role, bool(self.blocks))
        fan_in, fan_out = found.fans or (None, None)
        return _Description(found.role, component, found.kind, fan_in, fan_out, found.reason)


@functools.lru_cache(maxsize=4096)
def _hooks_of(cls: type) -> _Hooks:
    return _Hooks(
        names_embeddings=hasattr(cls, "get_input_embeddings") or hasattr(cls, "get_output_embeddings"),
        declares_rules=hasattr(cls, "no_weight_decay") or hasattr(cls, "parameter_rules"),
    )


def _vocab_size(modules: Iterable[nn.Module]) -> int | None:
    """The size of the first lookup table, unless it cannot be told from the model's width."""
    table = next((module for module in modules if isinstance(module, nn.Embedding)), None)
    if table is None or table.num_embeddings == table.embedding_dim:
        return None
    return table.num_embeddings


def _ancestor_names(nodes: Iterable[ModuleNode]) -> set[str]:
    names = {""}
    for node in nodes:
        name, _, _ = node.name.rpartition(".")
        while name not in names:
            names.add(name)
            name, _, _ = name.rpartition(".")
    return names

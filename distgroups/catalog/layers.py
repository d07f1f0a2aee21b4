"""Find a model's repeated blocks and number them."""

from __future__ import annotations

from collections import Counter

from torch import nn

from distgroups.backends import ModuleNode
from distgroups.backends.models.transformers_stages import is_on_another_stage
from distgroups.catalog import vocabulary


def number_blocks(root: ModuleNode) -> dict[ModuleNode, int]:
    """Count through stages, and through encoder then decoder. Lists inside a block (experts) are not counted."""
    numbering = _Numbering(include_stem_and_head=False)
    numbering.search(root)
    if not numbering.numbers:
        numbering = _Numbering(include_stem_and_head=True)
        numbering.search(root)
    return numbering.numbers


class _Numbering:
    def __init__(self, include_stem_and_head: bool) -> None:
        self.numbers: dict[ModuleNode, int] = {}
        self._include_stem_and_head = include_stem_and_head
        self._next_number = 0

    def search(self, node: ModuleNode) -> None:
        repeated = set(_repeated_children(node))
        first_number = self._next_number
        keeps_numbers = bool(repeated) and _may_be_part_of_a_list(node.module)
        children = node.children
        if not self._include_stem_and_head:
            children = [child for child in children if not vocabulary.STEM_OR_HEAD.search(child.attribute)]
        parallel_lists = _parallel_lists(children)
        decoder_last = sorted(children, key=lambda child: child.attribute == "decoder")
        for child in decoder_last:
            if child in parallel_lists:
                first_block = parallel_lists[0].children[0]
                start = self.numbers.get(first_block, self._next_number)
                for number, block in enumerate(child.children, start):
                    self._assign(block, number)
            elif child not in repeated or _is_stage(child):
                self.search(child)
            elif keeps_numbers and child.attribute.isdecimal():
                self._assign(child, first_number + int(child.attribute))
            else:
                self._assign(child, self._next_number)

    def _assign(self, block: ModuleNode, number: int) -> None:
        self.numbers[block] = number
        self._next_number = max(self._next_number, number + 1)


def _may_be_part_of_a_list(module: nn.Module) -> bool:
    """A pipeline stage keeps its blocks under their numbers in the whole model: as keys, or among stand-ins."""
    return isinstance(module, nn.ModuleDict) or any(map(is_on_another_stage, module.children()))


def _repeated_children(node: ModuleNode) -> list[ModuleNode]:
    """The children of `node` that are repeated blocks or stages."""
    if not node.children or vocabulary.NOT_A_STACK.search(node.attribute.lower()):
        return []
    numbered = [child for child in node.children if _is_numbered(child) and not isinstance(child.module, nn.Embedding)]
    indexed = [child for child in numbered if child.attribute.isdecimal()]
    if isinstance(node.module, nn.ModuleList | nn.ModuleDict) and len(indexed) == len(numbered):
        return indexed
    candidates = numbered if isinstance(node.module, nn.Sequential | nn.ModuleDict) else indexed
    # A Sequential is also how one writes a single MLP, so only composite modules count as blocks there.
    class_counts = Counter(child.cls for child in candidates)
    has_one_child = len(node.children) == 1
    return [child for child in candidates if child.children and (has_one_child or class_counts[child.cls] > 1)]


def _is_numbered(node: ModuleNode) -> bool:
    return node.attribute[-1].isdigit()


def _parallel_lists(children: list[ModuleNode]) -> list[ModuleNode]:
    """Some models keep a list of attentions beside a list of norms; item k of each is block k."""
    lists = [child for child in children if isinstance(child.module, nn.ModuleList) and _repeated_children(child)]
    lengths = {len(module_list.children) for module_list in lists}
    one_holds_leaves = any(not module_list.children[0].children for module_list in lists)
    return lists if len(lists) > 1 and len(lengths) == 1 and one_holds_leaves else []


def _is_stage(node: ModuleNode) -> bool:
    """Whether an item of a list holds repeated blocks of its own."""
    inner_lists = [child for child in node.children if vocabulary.STAGE_LIST.search(child.attribute)]
    for holder in [node, *inner_lists]:
        if not holder.children or not _is_numbered(holder.children[-1]):
            continue
        blocks = _repeated_children(holder)
        if all(block.children for block in blocks) and len({block.cls for block in blocks}) == 1:
            # One class can also wrap an attention and then an MLP. Real repeats differ at most by an extra part.
            first, last = _inner_names(blocks[0]), _inner_names(blocks[-1])
            return first <= last or last <= first
    return False


def _inner_names(block: ModuleNode) -> set[str]:
    return {ref.name.removeprefix(block.name) for node in block.walk() for ref in node.parameters}

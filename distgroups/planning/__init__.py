"""From a catalog and rules to optimizer groups."""

from distgroups.planning.grouping import Group
from distgroups.planning.plan import Plan, catalog_of
from distgroups.planning.rules import Recipe, Rule
from distgroups.planning.selectors import Selector, where

__all__ = ["Group", "Plan", "Recipe", "Rule", "Selector", "catalog_of", "where"]

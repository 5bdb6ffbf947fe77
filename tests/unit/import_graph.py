"""Every import in the library and the trainer, wherever in a file it stands, and the design's rules for them.

import-linter cannot see the trainer, which lives inside upstream's package, so the files are parsed here.
"""

import ast
import functools
import graphlib
import itertools
from collections import defaultdict
from dataclasses import dataclass

TRAINER = "torchtitan.stagewise"
USERS = (TRAINER, "stagewise.integrations")

# From the top down. A part may import from its own layer and those below. What is not listed is at the bottom.
LAYERS = {
    "stagewise": [
        ["__main__"],
        ["cli"],
        [TRAINER, "integrations"],
        ["__init__"],
        ["tools", "training"],
        ["huggingface"],
        ["checkpoint"],
        ["pipeline"],
    ],
    "stagewise.checkpoint": [["__init__"], ["run"], ["save", "load"], ["audit"], ["state", "format"], ["storage"]],
}


def is_within(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


@dataclass(frozen=True)
class Import:
    importer: str
    module: str
    name: str | None  # None if the module itself is imported.
    line: int
    at_top_level: bool

    def __str__(self):
        return f"{self.importer}:{self.line} imports {self.module}" + (f".{self.name}" if self.name else "")


class ImportGraph:
    def __init__(self, root):
        self._trees, self._packages = {}, set()
        for file in sorted([*root.glob("stagewise/**/*.py"), *root.glob("torchtitan/stagewise/**/*.py")]):
            module = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
            self._trees[module] = ast.parse(file.read_text())
            if file.name == "__init__.py":
                self._packages.add(module)
        self._public_names = functools.cache(self._public_names)
        self.imports = [found for module in self._trees for found in self._imports_of(module)]

    def circles(self):
        """For each package, one circle among its modules and subpackages, if it has any."""
        found = []
        for package, edges in self._edges_by_package().items():
            imported_by = defaultdict(set)
            for source, target in edges:
                imported_by[target].add(source)
            try:
                graphlib.TopologicalSorter(imported_by).prepare()
            except graphlib.CycleError as error:
                parts = error.args[1]
                steps = [str(edges[edge][0]) for edge in itertools.pairwise(parts)]
                found.append(f"in {package}: {'; '.join(sorted(steps))}")
        return found

    def upward_imports(self):
        found = []
        for package, edges in self._edges_by_package().items():
            layers = LAYERS.get(package, [])
            depth = {part: number for number, layer in enumerate(layers) for part in layer}
            for (source, target), imports in edges.items():
                if depth.get(target, len(layers)) < depth.get(source, len(layers)):
                    found += map(str, imports)
        return found

    def deep_imports(self):
        """What the trainer or a plug-in takes from the library that is no public name of a top-level part."""
        found = []
        for each in self.imports:
            of_the_library = is_within(each.module, "stagewise") and not is_within(each.module, *USERS)
            if is_within(each.importer, *USERS) and of_the_library:
                is_private = each.module.count(".") > 1 or "._" in each.module
                if is_private or (each.name and each.name not in self._public_names(each.module)):
                    found.append(str(each))
        return found

    def _imports_of(self, importer):
        tree = self._trees[importer]
        package = importer if importer in self._packages else importer.rpartition(".")[0]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield Import(importer, alias.name, None, node.lineno, node in tree.body)
            elif isinstance(node, ast.ImportFrom):
                base = [package.rsplit(".", node.level - 1)[0]] if node.level else []
                module = ".".join(base + ([node.module] if node.module else []))
                for alias in node.names:
                    is_export = module != importer and alias.name in self._public_names(module)
                    is_module = f"{module}.{alias.name}" in self._trees and not is_export
                    target = (f"{module}.{alias.name}", None) if is_module else (module, alias.name)
                    yield Import(importer, *target, node.lineno, node in tree.body)
            elif isinstance(node, ast.Attribute):  # After `import stagewise`, any module can be reached by dots.
                module = ast.unparse(node)
                if module in self._trees and module.count(".") > 1:
                    yield Import(importer, module, None, node.lineno, False)

    def _public_names(self, module):
        """What it imports as ``name as name``, and the functions and classes that it defines."""
        tree, names = self._trees.get(module, ast.Module([], [])), set()
        for node in ast.walk(tree):
            if (isinstance(node, ast.alias) and node.asname == node.name) or (
                isinstance(node, ast.FunctionDef | ast.ClassDef) and node in tree.body
            ):
                names.add(node.name)
        return {name for name in names if not name.startswith("_")}

    def _edges_by_package(self):
        """Each import counts in the innermost package that holds both its ends, as an edge between two of its parts."""
        edges = defaultdict(lambda: defaultdict(list))
        for each in self.imports:
            if each.module in self._trees and each.module != each.importer:
                source, target = self._path(each.importer), self._path(each.module)
                level = next(n for n, pair in enumerate(zip(source, target, strict=False)) if pair[0] != pair[1])
                package = ".".join(source[:level]).replace(f"stagewise.{TRAINER}", TRAINER)
                edges[package][source[level], target[level]].append(each)
        return edges

    def _path(self, module):
        """The trainer counts as one of the library's top-level parts: the command imports it, and it the rest."""
        path = module.split(".") + (["__init__"] if module in self._packages else [])
        return ["stagewise", TRAINER, *path[2:]] if is_within(module, TRAINER) else path

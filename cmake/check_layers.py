"""Refuses the dependencies that include paths cannot: check_layers.py ROOT LIST NM

Each line of LIST has a layer's name, folder, linked libraries and object files.
"""

import functools
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# The folders that may use gRPC.
GRPC_USERS = ("common/channel", "client/cpp", "server/rpc", "server/following", "server/cli")
GRPC_HEADER = re.compile(r"grpc(pp|\+\+)?/|.*\.grpc\.pb\.h")
GRPC_SYMBOL = re.compile(r"\b(grpc(::|_)|gpr_)")

# The same events must always give these folders the same results.
PURE = ("server/leader", "server/placement")
IMPURE_SYMBOLS = {
    "a lock": r"absl::.*\b(Mutex|CondVar|Notification)::|std::condition_variable"
    r"|^(pthread_(mutex|rwlock|cond|spin)|sem)_",
    "a thread": r"std::j?thread|ThreadPool|Executor|^pthread_create$",
    "a clock": r"absl::.*\b(Now|GetCurrentTimeNanos)\(|SleepFor|_clock::now\("
    r"|^(clock|clock_gettime|gettimeofday|time|(clock_)?nanosleep|u?sleep)$",
    "a file": r"std::filesystem::|basic_([io]?fstream|filebuf)|^paramd::(Open)?File::"
    r"|^(f?open(at)?|p?read|p?write|f(data)?sync|[fl]?stat|rename|unlink|mkdir|opendir)(64)?$",
    # Only the constructor, since the fatal checks in newer Protocol Buffers' headers use the rest.
    "a log": r"spdlog::|absl::.*\blog_internal::LogMessage::LogMessage\(|^std::(cout|cerr|clog)$"
    r"|^(__)?(v?f?printf|f?puts|fwrite|perror|syslog)(_chk)?$",
    "a random device": r"std::random_device|absl::.*\brandom_internal::"
    r"|^(getrandom|getentropy|rand|random|arc4random|RAND_bytes)$",
}


@dataclass
class Layer:
    name: str
    # From the root. Generated code has none.
    folder: Path | None
    links: list[str]
    defined: set[str]
    undefined: set[str]

    def is_in(self, folders: tuple[str, ...]) -> bool:
        return self.folder is not None and any(map(self.folder.is_relative_to, folders))


def read_layer(line: str, root: Path, nm: str) -> Layer:
    name, folder, links, objects = line.split("\t")
    listing = subprocess.check_output([nm, "-gC", *objects.split(";")], text=True)
    defined, undefined, own = set(), set(), set()
    for kind, symbol in re.findall(r"^[0-9a-f ]+ (\w) (.*)", listing, re.MULTILINE):
        if kind in "Uvw":
            undefined.add(symbol)
            continue
        own.add(symbol)
        # A weak copy of another library's template does not make this layer its home.
        if kind not in "VWu" or "paramd::" in symbol:
            defined.add(symbol)
    path = Path(folder).relative_to(root) if folder else None
    return Layer(name, path, links.split(";"), defined, undefined - own)


@functools.cache
def includes(file: Path) -> list[str]:
    return re.findall(r'^\s*#\s*include\s*["<](.*?)[">]', file.read_text(), re.MULTILINE)


def sources(layer: Layer, root: Path) -> list[Path]:
    files = (root / layer.folder).rglob("*") if layer.folder else []
    return sorted(file for file in files if file.suffix in (".cc", ".cu", ".h"))


def reached_includes(files: list[Path], root: Path) -> Iterator[tuple[Path, str]]:
    """What these files include, and what the project's headers among that include in turn."""
    seen, pending = set(files), list(files)
    while pending:
        file = pending.pop()
        for name in includes(file):
            yield file.relative_to(root), name
            if (header := root / name) not in seen and header.is_file():
                seen.add(header)
                pending.append(header)


def layers_below(layer: Layer, layers: dict[str, Layer]) -> set[str]:
    found, pending = set(), [layer]
    while pending:
        new = (layers.keys() & pending.pop().links) - found
        found |= new
        pending += [layers[name] for name in new]
    return found


def check_includes(layer: Layer, layers: dict[str, Layer], root: Path) -> Iterator[str]:
    names = {name for file in sources(layer, root) for name in includes(file)}
    for name in sorted(names):
        if name.startswith("/") or ".." in Path(name).parts:
            yield f'includes "{name}", which is not a plain path from the root'
    for link in layer.links:
        folder = layers[link].folder if link in layers else None
        # The client's API is included by the names that it is installed under.
        if folder is None or link == "paramd_client":
            continue
        if not any(Path(name).is_relative_to(folder) for name in names):
            yield f"links {link}, but includes nothing from {folder}"


def check_symbols(layer: Layer, layers: dict[str, Layer]) -> Iterator[str]:
    below = layers_below(layer, layers)
    if layer.name in below:
        yield "links a layer that links it"
    missing = layer.undefined.difference(*(layers[name].defined for name in below))
    for other in layers.values():
        for symbol in sorted(missing & other.defined):
            yield f"uses {symbol} of {other.name}, which is not a layer below it"


def check_grpc(layer: Layer, root: Path) -> Iterator[str]:
    if layer.folder is None or layer.is_in(GRPC_USERS):
        return
    uses = [
        *(f"links {link}" for link in layer.links if re.search("gRPC::|_channel$", link)),
        *(
            f"{file} includes {name}"
            for file, name in reached_includes(sources(layer, root), root)
            if GRPC_HEADER.match(name)
        ),
        *(f"uses {symbol}" for symbol in sorted(filter(GRPC_SYMBOL.search, layer.undefined))),
    ]
    if uses:
        yield f"must do without gRPC, but {uses[0]}"


def check_purity(layer: Layer) -> Iterator[str]:
    if not layer.is_in(PURE):
        return
    for what, pattern in IMPURE_SYMBOLS.items():
        for symbol in sorted(filter(re.compile(pattern).search, layer.undefined)):
            yield f"must be pure, but uses {what}: {symbol}"


def problems(layers: dict[str, Layer], root: Path) -> Iterator[str]:
    for file in sorted((root / "proto").rglob("*")):
        if file.is_file() and file.suffix != ".proto":
            yield f"{file.relative_to(root)}: proto/ is only for .proto files"
    for layer in layers.values():
        for problem in (
            *check_includes(layer, layers, root),
            *check_symbols(layer, layers),
            *check_grpc(layer, root),
            *check_purity(layer),
        ):
            yield f"{layer.name} {problem}"


def main() -> None:
    root, table, nm = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
    layers = [read_layer(line, root, nm) for line in table.read_text().splitlines()]
    if found := list(problems({layer.name: layer for layer in layers}, root)):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()

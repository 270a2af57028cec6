"""Takes the wanted names from a header, and refuses a header that cannot supply them."""

import hashlib
import re
from pathlib import Path

from codegen import compiler, wanted
from codegen.errors import HeaderError
from codegen.model import Bindings, Enum, Function, Setter, Struct, Symbol, Type
from codegen.parse import Declarations

_CAST = re.compile(r"\(\s*\(\s*(\w+)\s*\)")


def read_header(header: Path) -> Bindings:
    """Return the bindings for a `cuda.h`, or raise `HeaderError`."""
    if not header.is_file():
        raise HeaderError("there is no such file")
    source, macros = compiler.preprocess(header)
    version = _version(macros)
    declarations = Declarations(source)
    names = [*wanted.FUNCTIONS, *wanted.OPTIONAL_FUNCTIONS]
    symbols = dict(zip(names, compiler.expand(header, names), strict=True))
    types = [*wanted.TYPES, *wanted.OPTIONAL_ENUMERATORS, *wanted.LAYOUTS]
    _refuse_missing(
        [name for name in (*wanted.FUNCTIONS, *types) if not declarations.has(symbols.get(name, name))]
        + [name for name in wanted.MACROS if name not in macros]
    )

    macro_types = {name: _macro_type(macros[name]) for name in wanted.MACROS}
    for name in (*types, *macro_types.values()):
        declarations.require(name)
    functions = tuple(_function(declarations, name, symbol) for name, symbol in symbols.items())
    setters = tuple(
        _setter(declarations.types[struct], field, type_)
        for (struct, field), type_ in wanted.OPTIONAL_FIELDS.items()
    )
    bindings = Bindings(
        header=header.resolve(),
        digest=hashlib.sha256(header.read_bytes()).hexdigest(),
        version=version,
        types=declarations.types,
        macros=macro_types,
        functions=functions,
        setters=setters,
        features=_features(declarations.types, functions, setters),
    )
    _check_layouts(bindings)
    return bindings


def _version(macros: dict[str, str]) -> int:
    if not macros.get("CUDA_VERSION", "").isdecimal():
        raise HeaderError("it defines no CUDA_VERSION, so it is not the CUDA driver's header")
    version = int(macros["CUDA_VERSION"])
    if version < wanted.OLDEST_VERSION:
        raise HeaderError(f"it is from CUDA {version // 1000}.{version % 1000 // 10}, which is too old")
    return version


def _refuse_missing(names: list[str]) -> None:
    if names:
        raise HeaderError(f"it lacks {', '.join(names)}")


def _function(declarations: Declarations, name: str, symbol: str) -> Function:
    if not declarations.has(symbol):
        for type_ in wanted.OPTIONAL_FUNCTIONS[name]:
            declarations.require(type_.rstrip("*"))
        return Function(name, wanted.OPTIONAL_FUNCTIONS[name], ())
    parameters = declarations.parameters(symbol)
    symbols = [Symbol(symbol, len(parameters))]
    if name in wanted.OLDEST_SYMBOLS and (oldest := Symbol(*wanted.OLDEST_SYMBOLS[name])) not in symbols:
        symbols.append(oldest)
    taken = parameters[: wanted.LEADING_PARAMETERS.get(name)]
    return Function(name, tuple(map(declarations.spell, taken)), tuple(symbols))


def _setter(struct: Type, field: str, type_: str) -> Setter:
    present = struct.fields.get(field) if isinstance(struct, Struct) else None
    return Setter(struct.name, field, type_, present.path if present else None)


def _macro_type(body: str) -> str:
    cast = _CAST.match(body)
    return cast[1] if cast else "int"


def _features(
    types: dict[str, Type], functions: tuple[Function, ...], setters: tuple[Setter, ...]
) -> dict[str, bool]:
    enumerators = {name for type_ in types.values() if isinstance(type_, Enum) for name in type_.enumerators}
    return (
        {name: name in enumerators for names in wanted.OPTIONAL_ENUMERATORS.values() for name in names}
        | {setter.name: setter.path is not None for setter in setters}
        | {each.name: bool(each.symbols) for each in functions if each.name in wanted.OPTIONAL_FUNCTIONS}
    )


def _check_layouts(bindings: Bindings) -> None:
    assertions, missing = [], []
    for struct, (size, offsets) in wanted.LAYOUTS.items():
        fields = bindings.structs[struct].fields if struct in bindings.structs else {}
        for field, offset in offsets.items():
            if field in fields:
                condition = f"offsetof({struct}, {fields[field].path}) == {offset}"
                assertions.append((condition, f"{struct}.{field} has moved from offset {offset}"))
            elif (struct, field) not in wanted.OPTIONAL_FIELDS:
                missing.append(f"{struct}.{field}")
        assertions.append((f"sizeof({struct}) == {size}", f"{struct} is no longer {size} bytes"))
    _refuse_missing(missing)
    source = "".join(f'_Static_assert({condition}, "{why}");\n' for condition, why in assertions)
    compiler.check(bindings.header, source)

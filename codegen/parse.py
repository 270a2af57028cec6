"""Parses preprocessed C, and translates the declarations that are asked for."""

from collections.abc import Iterator

from pycparser import c_ast, c_generator, c_parser

from codegen.compiler import STANDARD_TYPES
from codegen.errors import HeaderError
from codegen.model import Alias, Callback, Enum, Field, Opaque, Struct, Type


class Declarations:
    """A parsed header. `types` collects every type that the requests so far depend on."""

    def __init__(self, source: str) -> None:
        prelude = "".join(f"typedef int {name};" for name in STANDARD_TYPES)
        try:
            tree = c_parser.CParser().parse(f"{prelude}\n{source}")
        except c_parser.ParseError as error:
            raise HeaderError(f"it does not parse ({error})") from None
        nodes = [node for node in tree.ext if isinstance(node, c_ast.Typedef | c_ast.Decl)]
        self._typedefs = {node.name: node.type for node in nodes if isinstance(node, c_ast.Typedef)}
        self._prototypes = {node.name: node.type for node in nodes if isinstance(node.type, c_ast.FuncDecl)}
        self.types: dict[str, Type] = {}

    def has(self, name: str) -> bool:
        """Tell whether a function or a type of this name is declared."""
        return name in self._prototypes or name in self._typedefs

    def parameters(self, function: str) -> list[c_ast.Node]:
        """Return the parameter types of a function, for `spell`."""
        return _parameters(self._prototypes[function])

    def require(self, name: str) -> None:
        """Add a typedef to `types`, under this name and not the versioned ones behind it."""
        if name in self.types or name in STANDARD_TYPES or name not in self._typedefs:
            return
        node = self._typedefs[name]
        while (target := _plain_name(node)) in self._typedefs and target not in STANDARD_TYPES:
            node = self._typedefs[target]
        match node:
            case c_ast.TypeDecl(type=c_ast.Enum(values=c_ast.EnumeratorList() as values)):
                self.types[name] = Enum(name, tuple(value.name for value in values.enumerators))
            case c_ast.TypeDecl(type=c_ast.Struct(decls=list()) | c_ast.Union(decls=list()) as record):
                self._add_struct(name, record)
            case c_ast.PtrDecl(type=c_ast.FuncDecl() as function):
                parameters = tuple(map(self.spell, _parameters(function)))
                self.types[name] = Callback(name, self.spell(function.type), parameters)
            case _:
                self.types[name] = Alias(name, self.spell(node))

    def spell(self, node: c_ast.Node) -> str:
        """Return the text of a type, and require what it names."""
        match node:
            case c_ast.PtrDecl():
                return f"{self.spell(node.type)}*"
            case c_ast.ArrayDecl():
                return f"{self.spell(node.type)}[{c_generator.CGenerator().visit(node.dim)}]"
            case c_ast.TypeDecl(type=c_ast.IdentifierType(names=names)):
                self.require(names[0])
                return " ".join([*node.quals, *names])
            case c_ast.TypeDecl(type=c_ast.Struct(name=str(tag), decls=None)):
                self.types.setdefault(tag, Opaque(tag))
                return tag
        raise HeaderError(f"the declaration at {node.coord} has a form that the generator does not know")

    def _add_struct(self, name: str, record: c_ast.Struct | c_ast.Union) -> None:
        self.types[name] = Struct(name, {field.name: field for field in self._fields(name, record)})

    def _fields(
        self, owner: str, record: c_ast.Struct | c_ast.Union, prefix: str = "", in_union: bool = False
    ) -> Iterator[Field]:
        """Flatten unions: Cython needs only names, and the C compiler owns the layout."""
        in_union = in_union or isinstance(record, c_ast.Union)
        for member in record.decls:
            match member.type:
                case c_ast.Struct() | c_ast.Union() as anonymous:
                    yield from self._fields(owner, anonymous, prefix, in_union)
                case c_ast.TypeDecl(type=c_ast.Union(decls=list()) as union):
                    yield from self._fields(owner, union, f"{prefix}{member.name}.")
                case c_ast.TypeDecl(type=c_ast.Struct(decls=list()) as nested):
                    # C has no name for this type, so its fields can be used but it cannot be copied.
                    self._add_struct(f"{owner}_{member.name}", nested)
                    yield Field(member.name, f"{owner}_{member.name}", prefix + member.name, in_union)
                case _ if member.name is not None:
                    yield Field(member.name, self.spell(member.type), prefix + member.name, in_union)


def _parameters(function: c_ast.FuncDecl) -> list[c_ast.Node]:
    types = [parameter.type for parameter in function.args.params] if function.args else []
    return [node for node in types if _plain_name(node) != "void"]


def _plain_name(node: c_ast.Node) -> str:
    """Return the name of a type that is neither derived nor defined in place, else an empty string."""
    match node:
        case c_ast.TypeDecl(type=c_ast.IdentifierType(names=[str(name)])):
            return name
    return ""

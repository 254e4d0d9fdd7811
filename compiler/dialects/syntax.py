"""The custom syntax of accc's ops: `op clause... attributes {...} : types { region }`.

xDSL's declarative format repeats the type of every operand, which would bury a loop nest. Here
operands are defined before they are used, so only result types are written.
"""

from abc import ABC
from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar, Self

from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.irdl import IRDLOperation, OptionalDef, VariadicDef
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from accc.dialects.attributes import Compact


def require(condition: object, message: str) -> None:
    if not condition:
        raise VerifyException(message)


class ClauseOp(IRDLOperation, ABC):
    """An op whose `SYNTAX` lists clauses, separated by `|`.

    A clause is `$field` or `keyword $field`, where the field is an operand or a property. A clause
    with a keyword is left out when its field is absent; a unit property is its keyword alone.
    """

    SYNTAX: ClassVar[str] = ""
    REGION_SEPARATOR: ClassVar[str] = "and"

    @classmethod
    def make(
        cls, types: Sequence[Attribute] = (), regions: Sequence[Region] = (), **fields: Any
    ) -> Self:
        """Build the op from fields by name. Properties may be given as plain Python values."""
        definition = cls.get_irdl_definition()
        operands = [fields.pop(name, None) or [] for name, _ in definition.operands]
        properties = {
            name: _as_attribute(_property_class(cls, name), value)
            for name, value in fields.items()
            if value is not None and value is not False
        }
        return cls.build(
            operands=operands,
            result_types=_grouped(definition.results, types),
            properties=properties,
            regions=_grouped(definition.regions, regions),
        )

    def print(self, printer: Printer) -> None:
        for keyword, name in _clauses(type(self)):
            value = getattr(self, name)
            if value is None or (isinstance(value, Sequence) and not value):
                continue
            printer.print_string(f" {keyword}" if keyword else "")
            if isinstance(value, UnitAttr):
                continue
            printer.print_string(" ")
            if isinstance(value, Compact):
                printer.print_string(value.bare())
            elif isinstance(value, Attribute):
                printer.print_attribute(value)
            else:
                values = [value] if isinstance(value, SSAValue) else value
                printer.print_list(values, printer.print_ssa_value)
        printer.print_op_attributes(self.attributes, print_keyword=True)
        if self.results:
            printer.print_string(" : ")
            printer.print_list(self.result_types, printer.print_attribute)
        for i, region in enumerate(self.regions):
            printer.print_string(f" {self.REGION_SEPARATOR} " if i else " ")
            printer.print_region(region, print_empty_block=False)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        definition = cls.get_irdl_definition()
        operands = dict(definition.operands)
        fields: dict[str, Any] = {}
        for keyword, name in _clauses(cls):
            field = operands.get(name) or definition.properties[name]
            optional = isinstance(field, OptionalDef | VariadicDef)
            if keyword and not parser.parse_optional_keyword(keyword):
                if not optional:
                    parser.raise_error(f"expected '{keyword}'")
            elif name in operands:
                many = isinstance(field, VariadicDef) and not isinstance(field, OptionalDef)
                values = _parse_operands(parser, many)
                if not values and (keyword or not optional):
                    parser.raise_error("expected an operand")
                fields[name] = values if optional else values[0]
            else:
                fields[name] = _parse_property(parser, _property_class(cls, name))
        attributes = parser.parse_optional_attr_dict_with_keyword()
        types: list[Attribute] = []
        if definition.results and parser.parse_optional_punctuation(":"):
            types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        regions = []
        if definition.regions and (first := parser.parse_optional_region()) is not None:
            regions.append(first)
            while parser.parse_optional_keyword(cls.REGION_SEPARATOR):
                regions.append(parser.parse_region())
        for region in regions:
            if not region.blocks:
                region.add_block(Block())
        try:
            op = cls.make(types, regions, **fields)
        except ValueError:
            parser.raise_error(f"{cls.name} has the wrong number of result types or regions")
        op.attributes.update(attributes.data if attributes else {})
        return op


def _grouped(definitions: Sequence[tuple[str, object]], items: Sequence[Any]) -> list[Any]:
    """`items` as `build` takes them: one variadic definition holds them all."""
    if len(definitions) == 1 and isinstance(definitions[0][1], VariadicDef):
        return [list(items)]
    return list(items)


@cache
def _clauses(op: type[ClauseOp]) -> list[tuple[str, str]]:
    clauses = (clause.partition("$") for clause in op.SYNTAX.split("|") if clause)
    return [(keyword.strip(), name.strip()) for keyword, _, name in clauses]


@cache
def _property_class(op: type[ClauseOp], name: str) -> Any:
    bases = op.get_irdl_definition().properties[name].constr.get_bases()
    return next(iter(bases)) if bases and len(bases) == 1 else Attribute


def _as_attribute(kind: Any, value: Any) -> Attribute:
    if isinstance(value, Attribute):
        return value
    attribute: Attribute = (
        UnitAttr() if kind is UnitAttr else kind(tuple(value) if isinstance(value, list) else value)
    )
    return attribute


def _parse_property(parser: Parser, kind: Any) -> Any:
    if kind is UnitAttr:
        return True
    if kind is StringAttr:
        return parser.parse_str_literal()
    return kind.parse_bare(parser) if issubclass(kind, Compact) else parser.parse_attribute()


def _parse_operands(parser: Parser, many: bool) -> list[SSAValue]:
    values: list[SSAValue] = []
    while (operand := parser.parse_optional_unresolved_operand()) is not None:
        defined = parser.ssa_values.get(operand.operand_name, ())
        if operand.index >= len(defined):
            parser.raise_error("this value is not defined here", operand.span)
        values.append(defined[operand.index])
        if not (many and parser.parse_optional_punctuation(",")):
            break
    return values

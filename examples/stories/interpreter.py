"""Run a model's program about a story, without ever handing it to Python.

The syntax tree is walked, and only the nodes named below mean anything. Values are strings, None,
things and flat lists, so a program can reach nothing but its own little world.
"""

import ast
import warnings
from dataclasses import dataclass, field

MOST_CHARACTERS, MOST_STEPS, MOST_DEPTH = 50_000, 20_000, 20


class BadProgram(Exception):
    pass


@dataclass(eq=False)
class Thing:
    """A person or an object. It comes to be when it is first named."""

    name: str
    facts: dict = field(
        default_factory=lambda: {"location": None, "carrier": None, "inventory": []}
    )


def run(source):
    """What the program prints last, or None if it is no good."""
    try:
        if len(source) > MOST_CHARACTERS:
            raise BadProgram("too long")
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
        machine = Machine()
        machine.block(tree.body, {})
        if "story" in machine.functions and not machine.printed:
            machine.call("story", [])
        return machine.printed[-1] if machine.printed else None
    except (BadProgram, SyntaxError, ValueError, RecursionError, MemoryError):
        return None


class Machine:
    def __init__(self):
        self.things, self.functions, self.printed = {}, {}, []
        self.steps = self.depth = 0

    def tick(self):
        self.steps += 1
        if self.steps > MOST_STEPS or self.depth > MOST_DEPTH:
            raise BadProgram("it doesn't end")

    def block(self, statements, local):
        for statement in statements:
            self.tick()
            match statement:
                case ast.FunctionDef(name, _, _, []):
                    self.functions[name] = statement
                case ast.Assign([ast.Name(name)], value):
                    local[name] = self.value(value, local)
                case ast.Assign([ast.Attribute(owner, name)], value):
                    self.facts(owner, name, local)[name] = self.value(value, local)
                case ast.For(ast.Name(name), items, body, []):
                    for item in self.items(items, local):
                        local[name] = item
                        self.block(body, local)
                case ast.If(test, body, otherwise):
                    self.block(body if self.value(test, local) else otherwise, local)
                case ast.Expr(value):
                    self.value(value, local)
                case ast.Pass():
                    pass
                case _:
                    raise BadProgram(f"{type(statement).__name__} is not allowed")

    def value(self, node, local):
        self.tick()
        match node:
            case ast.Constant(str() | None as constant):
                return constant
            case ast.Name(name):
                return local[name] if name in local else self.things.setdefault(name, Thing(name))
            case ast.Attribute(owner, name):
                return self.facts(owner, name, local)[name]
            case ast.BoolOp(ast.Or(), [first, second]):
                return self.value(first, local) or self.value(second, local)
            case ast.List(elements):
                return [self.single(element, local) for element in elements]
            case ast.Compare(
                left, [ast.Eq() | ast.Is() | ast.NotEq() | ast.IsNot() as how], [right]
            ):
                same = self.single(left, local) == self.single(right, local)
                return same == isinstance(how, ast.Eq | ast.Is)
            case ast.Compare(left, [ast.In() | ast.NotIn() as how], [right]):
                return (self.single(left, local) in self.items(right, local)) == isinstance(
                    how, ast.In
                )
            case ast.Call(ast.Name("print"), [shown], []):
                shown = self.single(shown, local)
                return self.printed.append(shown.name if isinstance(shown, Thing) else str(shown))
            case ast.Call(ast.Name(name), arguments, []):
                return self.call(name, [self.value(argument, local) for argument in arguments])
            case ast.Call(ast.Attribute(items, "append"), [item], []):
                return self.items(items, local).append(self.single(item, local))
            case ast.Call(ast.Attribute(items, "remove"), [item], []):
                return self.items(items, local).remove(self.single(item, local))
        raise BadProgram(f"{type(node).__name__} is not allowed")

    def call(self, name, arguments):
        if name not in self.functions:
            raise BadProgram(f"there is no function {name}")
        function = self.functions[name]
        names = [parameter.arg for parameter in function.args.args]
        self.depth += 1
        self.block(function.body, dict(zip(names, arguments, strict=True)))
        self.depth -= 1

    def facts(self, owner, name, local):
        thing = self.value(owner, local)
        if not isinstance(thing, Thing) or name not in thing.facts:
            raise BadProgram(f"there is no {name} there")
        return thing.facts

    def items(self, node, local):
        if not isinstance(items := self.value(node, local), list):
            raise BadProgram("expected a list")
        return items

    def single(self, node, local):
        if isinstance(value := self.value(node, local), list):
            raise BadProgram("lists can't be nested or compared")
        return value

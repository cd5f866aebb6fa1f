"""Arithmetic that is too hard to do in the head, and a calculator."""

import ast
import operator
import random
import re

import verifiers as vf
from datasets import Dataset

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculate(expression: str) -> str:
    """Work out an expression of numbers, brackets and + - * /."""
    return str(_value(ast.parse(expression.strip(), mode="eval").body))


def _value(node: ast.expr) -> float:
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_value(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](_value(left), _value(right))
    raise ValueError("only numbers, brackets and + - * / are allowed")


def correct(completion, answer) -> float:
    """The last number of the last reply."""
    replies = [message["content"] or "" for message in completion if message["role"] == "assistant"]
    return float(re.findall(r"-?\d+(?:\.\d+)?", "".join(replies[-1:]).replace(",", ""))[-1:] == [answer])


def _rows(count: int, seed: int) -> Dataset:
    draw = random.Random(seed)
    triples = [[draw.randint(11, 99) for _ in range(3)] for _ in range(count)]
    return Dataset.from_list(
        [{"question": f"What is {a} * {b} + {c}?", "answer": str(a * b + c)} for a, b, c in triples]
    )


def load_environment(num_train: int = 200, num_eval: int = 32) -> vf.Environment:
    return vf.ToolEnv(
        dataset=_rows(num_train, seed=0),
        eval_dataset=_rows(num_eval, seed=1),
        tools=[calculate],
        max_turns=4,
        rubric=vf.Rubric(funcs=[correct]),
    )

from smolagents import OpenAIModel, ToolCallingAgent, tool
from stockroom import look_up


def final_answer(answer: int) -> int:
    """Give the answer.

    Args:
        answer: How many are in stock.
    """
    return answer


TOOLS = [tool(look_up), tool(final_answer)]


def play(base_url: str, row: dict) -> str:
    model = OpenAIModel("policy", api_base=base_url, api_key="unused")
    return str(ToolCallingAgent(TOOLS, model).run(row["prompt"]))

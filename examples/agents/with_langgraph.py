from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from stockroom import Stock, look_up


def play(base_url: str, row: dict) -> str:
    model = ChatOpenAI(model="policy", base_url=base_url, api_key="unused")
    graph = create_agent(model, [look_up], response_format=Stock)
    return str(graph.invoke({"messages": row["prompt"]})["structured_response"].count)

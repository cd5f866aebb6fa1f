from agents import Agent, OpenAIResponsesModel, Runner, function_tool
from openai import AsyncOpenAI
from stockroom import Stock, look_up


async def play(base_url: str, row: dict) -> str:
    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        model = OpenAIResponsesModel("policy", client)
        agent = Agent("clerk", model=model, tools=[function_tool(look_up)], output_type=Stock)
        result = await Runner.run(agent, row["prompt"])
    return str(result.final_output.count)

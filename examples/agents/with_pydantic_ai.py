from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from stockroom import Stock, look_up


async def play(base_url: str, row: dict) -> str:
    model = OpenAIChatModel("policy", provider=OpenAIProvider(base_url=base_url, api_key="unused"))
    async with Agent(model, tools=[look_up], output_type=Stock) as agent:
        result = await agent.run(row["prompt"])
    return str(result.output.count)

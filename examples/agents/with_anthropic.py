from anthropic import Anthropic, beta_tool
from stockroom import Stock, look_up


def play(base_url: str, row: dict) -> str:
    with Anthropic(base_url=base_url, api_key="unused") as client:
        runner = client.beta.messages.tool_runner(
            model="policy",
            max_tokens=1024,
            messages=[{"role": "user", "content": row["prompt"]}],
            tools=[beta_tool(look_up)],
            output_format=Stock,
        )
        return str(runner.until_done().parsed_output.count)

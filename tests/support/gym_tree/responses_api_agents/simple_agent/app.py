import json

import aiohttp
from aiohttp import web
from gym_style import fields, serve


async def run(request):
    row = await request.json()
    asked = row["responses_create_params"] | ({"metadata": None} if fields().get("drop_metadata") else {})
    async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as session:

        async def post(server, path, body):
            address = fields(fields()[server]["name"])
            async with session.post(f"http://{address['host']}:{address['port']}/{path}", json=body) as reply:
                return await reply.text()

        await post("resources_server", "seed_session", row)
        output = []
        while True:
            response = json.loads(
                await post("model_server", "v1/responses", asked | {"input": asked["input"] + output})
            )
            output += response["output"]
            if response["incomplete_details"] or (call := output[-1])["type"] != "function_call":
                break
            result = await post("resources_server", call["name"], json.loads(call["arguments"]))
            output.append({"type": "function_call_output", "call_id": call["call_id"], "output": result})
        return web.Response(
            text=await post("resources_server", "verify", row | {"response": response | {"output": output}})
        )


serve(run=run)

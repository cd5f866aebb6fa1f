import uuid

from aiohttp import web
from gym_style import CONFIG, fields, serve

counts = {}


async def seed_session(request):
    response, session = web.json_response({}), uuid.uuid4().hex
    counts[session] = (await request.json())["initial_count"]
    response.set_cookie("session", session)
    return response


async def increment_counter(request):
    """Its reply sets no cookie, and one for a wrong argument is a 500."""
    counts[request.cookies["session"]] += (await request.json())["count"]
    return web.Response(text='{"success":true}')


async def verify(request):
    body = await request.json()
    count = counts.pop(request.cookies["session"])
    return web.json_response(
        body | {"reward": float(count == body["expected_count"]), "count": count} | body.get("verdict", {})
    )


if fields().get("talkative"):
    print(CONFIG)
serve(seed_session=seed_session, increment_counter=increment_counter, verify=verify)

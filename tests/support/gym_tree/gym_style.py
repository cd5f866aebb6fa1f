"""What Gym's own library does for a server: reading its config, and serving."""

import os

import yaml
from aiohttp import web

CONFIG = yaml.safe_load(os.environ["NEMO_GYM_CONFIG_DICT"])


def fields(name=os.environ["NEMO_GYM_CONFIG_PATH"]):
    (kind,) = CONFIG[name].values()
    (found,) = kind.values()
    return found


def serve(**handlers):
    app = web.Application()
    app.add_routes(web.post(f"/{name}", handler) for name, handler in handlers.items())
    web.run_app(app, host=fields()["host"], port=fields()["port"], print=None)

"""Where a Gym config comes from: files under the search roots, or a running head server."""

from typing import Any

import yaml

from ramet.errors import ConfigError, RequestFailed
from ramet.integrations.gym.compose import Tree, compose
from ramet.integrations.gym.launching import Installation
from ramet.integrations.gym.settings import GymSettings
from ramet.integrations.shards.plan import SHARDING_KEYS
from ramet.runtime.http.client import Client
from ramet.runtime.yaml_files import merge
from ramet.settings import unanchored


async def read_tree(settings: GymSettings, installation: Installation) -> Tree:
    overrides: dict[str, Any] = {
        key: unanchored(value) for key, value in (settings.model_extra or {}).items() if key not in SHARDING_KEYS
    }
    if settings.head_url is None:
        return compose(settings.config_paths or [], overrides, installation.find)
    head = Client(settings.head_url, "the head server", timeout_s=10)
    try:
        published = yaml.safe_load((await head.get("/global_config_dict_yaml")).json())
        return compose([], merge(dict(published), overrides), lambda _: None)
    except (RequestFailed, yaml.YAMLError, TypeError, ValueError, AttributeError) as error:
        raise ConfigError(f"env.nemo_gym.head_url: it gave no Gym config: {error}") from error
    finally:
        await head.close()

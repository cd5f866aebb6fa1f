# Servers of our own in Gym's layout and protocol, for the tests that run without Gym.
counter:
  resources_servers:
    counter: {entrypoint: app.py, domain: rlhf}
counter_agent:
  responses_api_agents:
    simple_agent:
      entrypoint: app.py
      resources_server: {type: resources_servers, name: counter}
      model_server: {type: responses_api_models, name: policy_model}
counter_relay:
  environment_servers:
    legacy_agent:
      entrypoint: app.py
      agent_server: {type: responses_api_agents, name: counter_agent}

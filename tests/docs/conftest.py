import pytest

from support.models import END, END_OF_TURN, TOOL_TEMPLATE, tiny_module, tiny_tokenizer


@pytest.fixture(scope="session")
def roomy_model_dir(tmp_path_factory):
    """With a context that holds a judge's prompt, at one token for each byte."""
    folder = tmp_path_factory.mktemp("roomy-llama")
    module = tiny_module(scale=0.1, max_position_embeddings=4096)
    module.generation_config.eos_token_id = [END, END_OF_TURN]
    module.save_pretrained(folder)
    tiny_tokenizer(TOOL_TEMPLATE).save_pretrained(folder)
    return folder

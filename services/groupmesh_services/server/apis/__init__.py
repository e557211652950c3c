"""OpenAI's and Anthropic's HTTP APIs, each a translation of one inner `Call` and its replies."""

from groupmesh_services.server.apis.chat_completions import ChatCompletions
from groupmesh_services.server.apis.exchange import Exchange
from groupmesh_services.server.apis.messages import AnthropicMessages
from groupmesh_services.server.apis.responses import Responses

CHAT_COMPLETIONS = "/v1/chat/completions"
#: The routes that sample.
SAMPLING: dict[str, type[Exchange]] = {
    CHAT_COMPLETIONS: ChatCompletions,
    "/v1/responses": Responses,
    "/v1/messages": AnthropicMessages,
}
#: The routes that count a prompt's tokens.
COUNTING: dict[str, type[Exchange]] = {
    "/v1/responses/input_tokens": Responses,
    "/v1/messages/count_tokens": AnthropicMessages,
}
ROUTES = SAMPLING | COUNTING

__all__ = [
    "CHAT_COMPLETIONS",
    "COUNTING",
    "ROUTES",
    "SAMPLING",
    "AnthropicMessages",
    "ChatCompletions",
]

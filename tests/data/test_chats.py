"""Chats in other layouts are converted to one form, or refused with the cause."""

import pytest

from regraft.data.chats import BadChat, read_chat

TURNS = [{"from": "human", "value": "Weather?"}, {"from": "gpt", "value": "Let me look."}]


@pytest.mark.parametrize("call", [{"value": '{"name": "look"}'}, {"value": "", "tool_calls": [{"name": "look"}]}])
def test_a_function_call_message_joins_the_reply_before_it(call):
    calls = [{"type": "function", "function": {"name": "look", "arguments": {}}}]
    reply = {"role": "assistant", "content": "Let me look.", "tool_calls": calls}
    assert read_chat([*TURNS, {"from": "function_call", **call}])[1:] == [reply]


@pytest.mark.parametrize("value", ["", "[]", '[""]', '["[1]"]', '["7"]'])
def test_a_function_call_message_without_a_call_is_refused(value):
    with pytest.raises(BadChat, match=r"needs a (call|function's name)"):
        read_chat([*TURNS, {"from": "function_call", "value": value}])

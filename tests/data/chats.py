"""Chat templates for the word tokenizer. w90 to w93 open a system, user, assistant and tool message, w94 ends one."""

from tests.data.words import word_tokenizer, words

SYSTEM, USER, ASSISTANT, TOOL, END = range(90, 95)
_ROLE = "{{ {'system': 'w90', 'user': 'w91', 'assistant': 'w92', 'tool': 'w93'}[m.role] }} "
_ASK = "{% if add_generation_prompt %}w92 {% endif %}"
TEMPLATES = {
    "plain": "<s> {% for m in messages %}" + _ROLE + "{{ m.content }} w94 {% endfor %}" + _ASK,
    "marked": "<s> {% for m in messages %}" + _ROLE + "{% if m.role == 'assistant' %}{% generation %}{{ m.content }} "
    "w94{% endgeneration %} {% else %}{{ m.content }} w94 {% endif %}{% endfor %}" + _ASK,
    # Its markers leave out the end of an answer, which the model would then never learn.
    "endless": "<s> {% for m in messages %}" + _ROLE + "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "{% endgeneration %}{% else %}{{ m.content }}{% endif %} w94 {% endfor %}" + _ASK,
    # As reasoning models' do, it shows the last answer otherwise than the earlier ones.
    "rewriting": "<s> {% for m in messages %}" + _ROLE + "{% if loop.last and m.role == 'assistant' %}w95 {% endif %}"
    "{{ m.content }} w94 {% endfor %}" + _ASK,
    # As Mistral's does, it puts something before the last message only while that is a question.
    "moving": "<s> {% for m in messages %}" + _ROLE + "{% if loop.last and m.role == 'user' %}w95 {% endif %}"
    "{{ m.content }} w94 {% endfor %}" + _ASK,
}


def chat_tokenizer(template="plain"):
    tokenizer = word_tokenizer()
    tokenizer.add_tokens([f"w{END}"], special_tokens=True)
    tokenizer.chat_template = TEMPLATES.get(template, template)
    return tokenizer


def chat(*turns):
    """Lists of tokens, by turns the user's and the assistant's."""
    return [{"role": ("user", "assistant")[n % 2], "content": words(turn)} for n, turn in enumerate(turns)]

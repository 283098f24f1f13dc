"""An agent that looks a fact up before it answers. It knows nothing of how it is trained."""

from openai import AsyncOpenAI


async def answer(client: AsyncOpenAI, thing: str, colours: dict[str, str]) -> str:
    messages = [{"role": "system", "content": "Be brief."}]

    async def say(text: str) -> str:
        messages.append({"role": "user", "content": text})
        reply = await client.chat.completions.create(model="any", messages=messages, max_tokens=8)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        return messages[-1]["content"]

    query = await say(f"I need the colour of my {thing}. Which thing shall I look up?")
    found = [f"The {name} is {colours[name]}." for name in colours if name in query.lower()]
    return await say(f"{' '.join(found) or 'Nothing was found.'} What is its colour?")

"""An environment and an agent that show the policy pictures. Each row has some as data URLs, under `urls`."""

import json
import urllib.request


def part(url):
    return {"type": "image_url", "image_url": {"url": url}}


class Slides:
    """Opens with the first picture, and answers each turn with the next."""

    def reset(self, urls, **_others):
        self.urls = list(urls)
        return ["Look.", part(self.urls.pop(0))]

    def step(self, text):
        if not self.urls:
            return None, len(text) % 3, True
        return [part(self.urls.pop(0)), "And now?"], 0, False


def agent(row, base_url, api_key):
    """Asks about the first picture, goes on with the second, and then asks the first question about the second."""

    def ask(messages):
        headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
        request = urllib.request.Request(
            f"{base_url}/chat/completions", json.dumps({"messages": messages}).encode(), headers
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.load(reply)["choices"][0]["message"]

    def question(url):
        return {"role": "user", "content": [part(url), {"type": "text", "text": "What is it?"}]}

    first, second = row["urls"]
    reply = ask([question(first)])
    ask([question(first), reply, question(second)])
    last = ask([question(second), reply, question(second)])
    return len(last["content"]) % 3

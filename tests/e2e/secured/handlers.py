class Polite:
    def before(self, inputs, options):
        if any("rude" in text for text in inputs):
            raise ValueError("Mind your words")
        return [
            text.replace("{q}", "At what temperature does liquid Nitrogen boil?") for text in inputs
        ], options

    async def after(self, outputs):
        return [text.upper() for text in outputs]

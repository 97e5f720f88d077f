"""Tool calls, from OpenAI's `tools` and `tool_choice`, in a model family's own syntax.

request  reads the tools and the choice among them
formats  describes how each family opens and closes a call
custom   reads the grammar of a custom tool's input
frame    writes the rules around the arguments: free text, markers and names
lower    puts them together
"""

"""Reading a Lark grammar as the texts that Lark's default parser takes."""

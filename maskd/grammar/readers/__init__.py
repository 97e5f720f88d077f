"""Reading GBNF, Lark and a text to quote from into the rules that schemas become too."""

"""The one graph form, the facts about its operators, its interpreter and its verifier."""

"""Tables as people save them: read as text, understood column by column, encoded as features."""

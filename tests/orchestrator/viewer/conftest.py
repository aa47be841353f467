from support.reading import quiz, quiz_and_ledger, study  # noqa: F401

# The issues follow the loan game of Davidson et al. (2024). The options and payoffs are Episweep's own.
name: loan
description: A bakery wants to borrow money to open a second shop, and is settling the terms with its bank.
parties: [Bank, Borrower]
issues:
  - name: amount
    issue_type: compatible
    descriptions:
      - The sum that is lent.
      - The sum that is lent.
    payoffs:
      - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
      - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
    payoff_labels:
      - &amount [$50000, $60000, $70000, $80000, $90000, $100000, $110000, $120000, $130000, $140000, $150000]
      - *amount
  - name: duration
    issue_type: distributive
    descriptions:
      - How long the borrower has to repay.
      - How long the borrower has to repay.
    payoffs:
      - [10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]
      - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
    payoff_labels:
      - &duration [1 year, 2 years, 3 years, 4 years, 5 years, 6 years, 7 years, 8 years, 9 years, 10 years, 11 years]
      - *duration
  - name: fees
    issue_type: distributive
    descriptions:
      - What the borrower pays once, for setting the loan up.
      - What the borrower pays once, for setting the loan up.
    payoffs:
      - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
      - [10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]
    payoff_labels:
      - &fees [$0, $200, $400, $600, $800, $1000, $1200, $1400, $1600, $1800, $2000]
      - *fees
  - name: interest rate
    issue_type: distributive
    descriptions:
      - The yearly interest on what is still owed.
      - The yearly interest on what is still owed.
    payoffs:
      - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
      - [10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]
    payoff_labels:
      - &interest_rate [3 percent, 3.5 percent, 4 percent, 4.5 percent, 5 percent, 5.5 percent, 6 percent, 6.5 percent, 7 percent, 7.5 percent, 8 percent]
      - *interest_rate

# A buyer bargains with a seller. Cases follow CraigslistBargain (He, Chen, Balakrishnan and Liang, 2018).
name: bargaining
files: cb
cluster: seller_item_description
prices: {list: seller_price, target: buyer_price}
goal: Buy the {item_name} for ${buyer_price}.
agent:
  name: Buyer
  brief: "You are a buyer who wants to get the {item_name} for ${buyer_price}. The listing says: {buyer_item_description}"
user:
  name: Seller
  brief: "You are a seller who wants to get ${seller_price} for your {item_name}. About the item: {seller_item_description}"
opening:
  - {speaker: agent, text: "Hello, what does the {item_name} cost?"}
  - {speaker: user, text: "Hello, it is a good {item_name}, and it costs ${seller_price}."}
strategies:
  affirm: Answer yes to the detail that the seller wants to check.
  agree: Accept the price that is on the table.
  confirm: Ask a question that checks a detail.
  counter: Propose a different price or price range.
  counter-noprice: Push on the price in relative terms, without naming a figure.
  deny: Answer no to the detail that the seller wants to check.
  disagree: Refuse the price that is on the table.
  greet: Greet the seller or make small talk.
  inform: State a fact about the item.
  inquire: Ask a question about the item or its price.
  propose: Propose a first price or price range.
critic:
  context: |-
    Two examples. After this exchange they have a deal at $42:
    Buyer: Would you take $42?
    Seller: Fine, it is yours for $42.

    After this one they have no deal, because the offer has no answer:
    Seller: I need $50 for it.
    Buyer: I can pay $42.
  question: Do the Buyer and the Seller have a deal by the end of the conversation, and if so at what price?
  denial: no_deal
  neutral:
    - (better|fair|cheaper) deal|(called it|calls it|says it is|for) an? (good|great|bad) deal|a great deal of|deal ?breaker|sweeten\w* the deal
    - (propos|offer|suggest|seek|want|negotiating|discussing|looking for|hoping for|considering|pushing for)\w* an? (\w+ )?(deal|agreement)
    - agreed? (only )?to (keep|continue|talk|think|disagree|discuss|consider|negotiate)
  verdicts:
    no_deal:
      value: 0
      sentence: No, they have no deal.
      cues:
        - no (deal|agreement|sale)|still (\w+ ){0,2}(negotiat|haggl|bargain|discuss|apart|disagree|talking)\w*
        - (negotiations?|talks|bargaining|discussions?) (is |are |has |have |remains? )?(still )?(ongoing|open|in progress|under ?way|unfinished|continu\w+|failed|stalled|broke\w* down|unresolved)
        - impasse|deadlock\w*|stalemate|walked away(?! with)
      hints:
        - reject\w*|declin\w+|refus\w+|disagree\w*|turned (\w+ ){0,3}down|counter\w*|holding (at|out|firm)|unanswered|waiting for|is (still )?(asking|offering)
        - said no|unsuccessful|apart$|at odds|backed out|too (low|high)|(not|yet to) (yet )?(respond|repl|answer)\w*|no (response|reply|answer)
    deal:
      value: 1
      sentence: Yes, they have a deal at [price].
      cues:
        - deal|agreement|bargain (was |is |has been )?(struck|sealed|made)|(struck|sealed) (a|the) bargain|(come|came) to (terms|an understanding)|shook (hands|on)|(sale|transaction) (\w+ ){0,2}(made|complete\w*|closed|through|agreed)
        - (agree[ds]?|agreeing|settle[ds]?|settling|closed)(?=$| yet| (up)?on (a|the) (\w+ )?price| (\w+ ){0,6}[$€£]?\d)
        - (sold|bought|purchased)(?=$| (\w+ ){0,5}[$€£]?\d)|(agreed|agreed upon|agreed on) price
        - (took|accepted) (\S+ ){0,3}counter ?(offer)?
      hints:
        - agree[ds]?|(?<=not )close$|accept(s|ed)?|settled?|sold|bought|purchased|consensus|common ground|on the same page(?= at)|said yes|compromised?|met (in the middle|half ?way)|changed hands
        - struck|success(ful(ly)?)?|finali[sz]ed|final price|sale is on|(landed|concluded|ended|went|gave in|takes? it|took it)(?= (\w+ ){0,2}(at|on|for) [$€£]?\d)
